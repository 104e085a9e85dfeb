"""Stream weights that lie in coded strips. The nest is that of any stream, around a call for each strip."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from fuser.kernel.ir import Ref
from fuser.kernel.products import Product
from fuser.loops.expressions import Extent
from fuser.loops.ir import Microkernel
from fuser.passes.coded_strips import WIDTH
from fuser.symbolic.index import Axis, extent_of
from fuser.targets.c.products.coded import CodedProducts
from fuser.targets.c.products.spans import BlockScope, Span
from fuser.targets.c.products.streams.blocks import RowBuffer
from fuser.targets.c.products.streams.schedule import StreamSchedule
from fuser.targets.c.products.streams.writer import StreamWriter


@dataclass(frozen=True)
class CodedStreamSchedule(StreamSchedule):
    coded: CodedProducts = field(kw_only=True)

    @property
    def label(self) -> str:
        return "product_of_codes"

    def block_of(self, depth: tuple[Axis, ...]) -> int:
        """Blocks would interrupt the stream."""
        return int(extent_of(depth))


class CodedStreamWriter(StreamWriter):
    schedule: CodedStreamSchedule

    def _multiply(
        self, task: BlockScope, rows: Span, columns: Span, depth: Span, alike: Sequence[Product],
        lefts: Mapping[Ref, RowBuffer], sums: Mapping[Ref, RowBuffer], recent: RowBuffer | None,
    ) -> None:  # fmt: skip
        build = self.build
        for product in alike:
            weight, first = self.schedule.coded.strip(task, product, columns.start)
            build.add(Microkernel("start_coded", weight.codes.dtype, weight.arguments(build, first, depth.length)))
        self._stage(task, rows, depth, lefts)
        with build.loop("done", 0, columns.length, WIDTH) as done:
            for product in alike:
                weight, first = self.schedule.coded.strip(task, product, columns.start + done)
                target, left = sums[product.ref], lefts[product.pairs[0][0]]
                arguments = (
                    build.address(target.buffer, done, is_written=True), Extent(target.pitch),
                    build.address(left.buffer, Extent(0)), Extent(left.pitch), rows.length,
                    *weight.arguments(build, first, depth.length),
                )  # fmt: skip
                build.add(Microkernel("dot_coded", weight.codes.dtype, arguments))
