"""Make a kernel out of part of another. Values pass between such kernels through workspaces."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

import torch

from fuser.groups.buffer import Buffer
from fuser.kernel.body import Body
from fuser.kernel.ir import Derivation, KernelIR, Load, Ref, Store
from fuser.symbolic import sizes
from fuser.symbolic.index import Axis, flatten


class Extraction:
    """Copies a kernel's ops to a new body as they are asked for. Those in `given` are obtained in another way."""

    def __init__(self, kernel: KernelIR, given: Mapping[Ref, Callable[[Body], Ref]] | None = None) -> None:
        self.kernel, self.given = kernel, given or {}
        self.body = Body(kernel.facts)
        self.moved: dict[Ref, Ref] = {}

    def take(self, roots: Iterable[Ref]) -> list[Ref]:
        """Returns their refs in the new body."""
        roots = list(roots)
        for ref in self.kernel.needed_for(roots, lambda ref: ref in self.given or ref in self.moved):
            self._obtain(self.kernel.body[ref].uses)
            self.moved[ref] = self.body.copy(self.kernel.body[ref], self.moved)
        self._obtain(roots)
        return [self.moved[ref] for ref in roots]

    def _obtain(self, refs: Iterable[Ref]) -> None:
        self.moved |= {ref: self.given[ref](self.body) for ref in refs if ref not in self.moved}

    def finish(
        self, derivation: Derivation, axes: Iterable[Axis], reduced: Iterable[Axis], workspaces: Iterable[Workspace]
    ) -> KernelIR:
        lengths = {workspace.buffer: workspace.length for workspace in workspaces}
        kernel = self.kernel
        elements, reach = {**kernel.elements, **lengths}, kernel.reach.union(lengths.values())
        outline = replace(kernel, axes=tuple(axes), reduced=frozenset(reduced), elements=elements, reach=reach)
        return self.body.finish(replace(outline, derivation=derivation))


class Workspace:
    """A buffer with one element for each point of some axes."""

    def __init__(self, name: str, dtype: torch.dtype, axes: Sequence[Axis]) -> None:
        self.buffer = Buffer(name, dtype, fresh=True, workspace=True)
        self.index, self.length = flatten(axes), sizes.product(axis.extent for axis in axes)

    def load(self, body: Body) -> Ref:
        return body.add(Load(dtype=self.buffer.dtype, index=self.index, buffer=self.buffer))

    def store(self, body: Body, value: Ref) -> None:
        body.add(Store(dtype=self.buffer.dtype, args=(value,), index=self.index, buffer=self.buffer))
