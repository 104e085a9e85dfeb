"""Find a graph's programs in the cache, and keep them there.

Tracing may add guards on sizes, so one key can stand for a few entries: the first whose guards hold is taken.
"""

from __future__ import annotations

import hashlib
import json
import logging
import pickle
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import fx

from fuser.assembly.statistics import count_graph
from fuser.aten.importer.sources import users_line
from fuser.frontend.dynamo.cache.key import key_of
from fuser.frontend.dynamo.describing.values import Unhashable
from fuser.options import Options
from fuser.runtime.errors import UnsupportedError
from fuser.runtime.program.code import Code
from fuser.runtime.program.records import OR_LINE, Call, variants_of
from fuser.runtime.program.traversal import rewritten
from fuser.runtime.python import saving
from fuser.runtime.python.autograd.wrapping import TracedPrograms
from fuser.runtime.python.support.users_kernel import UsersKernel, UsersLaunch
from fuser.runtime.toolchain.binaries.cache import DiskCache
from fuser.torch_private import dynamo
from fuser.torch_private.context import SizeGuards

if TYPE_CHECKING:
    from fuser.assembly.launches import Examples
    from fuser.passes.partition.recall import Recall
    from fuser.passes.partition.requests import BackwardGraph

T = TypeVar("T")
ENTRIES = 8  # for each key: as many as Dynamo keeps for a function
_LAUNCH = "launch "  # In an entry, the op "launch 2" launches the third of the user's Triton kernels.
_log = logging.getLogger("fuser.cache")


def place_of(module: fx.GraphModule, inputs: Sequence[Any], options: Options) -> Place | None:
    try:
        return Place(key_of(module, inputs, options), module)
    except Unhashable as reason:
        _log.info("a graph is not cached, because %s", reason)
        return None


@dataclass(frozen=True)
class Found:
    """An entry that has been read from the cache."""

    traced: TracedPrograms
    codes: dict[Code, str]  # to build before the first call
    pickled: bytes
    pickled_recall: bytes
    users_kernels: Sequence[UsersKernel]
    lines: Mapping[str, str]  # from the user's lines when the entry was stored, to those lines now

    def backward_graph(self) -> tuple[BackwardGraph, Examples]:
        from fuser.frontend.dynamo.cache import backward_graphs

        return backward_graphs.from_bytes(self.pickled, self.users_kernels)

    def recall(self) -> tuple[Recall, Examples]:
        from fuser.frontend.dynamo.cache import backward_graphs

        return backward_graphs.from_bytes(self.pickled_recall, ())

    def relocated(self, record: T) -> T:
        return _relocated(record, self.lines)


class Place:
    """One graph's entries in the cache. Make it before tracing the graph, so that it sees which guards are added."""

    def __init__(self, key: str, module: fx.GraphModule) -> None:
        self.cache, self.is_off = DiskCache(), torch.compiler.config.force_disable_caches
        self.lines = [users_line(node) for node in _nodes(module)]
        # An entry's lines can be moved to these only if the same nodes share a line, and the same nodes have none.
        numbers = {"": 0}
        sharing = [numbers.setdefault(line, len(numbers)) for line in self.lines]
        key = hashlib.sha256(f"{key} {sharing}".encode()).hexdigest()
        self.names = [f"{key}.{number}" for number in range(ENTRIES)]
        launches = filter(dynamo.is_a_launch, _nodes(module))
        self.users_kernels = [UsersKernel(*dynamo.launched_by(node)[:2]) for node in launches]
        self.sizes = SizeGuards([node.meta["example_value"] for node in module.graph.find_nodes(op="placeholder")])
        self.guards: str | None = None

    def entries(self) -> Iterator[tuple[str, dict[str, Any] | None, bytes]]:
        """Each entry's name, its header (None if the entry is free) and the rest.

        An entry is a line of JSON for its header, a line with the programs, and then perhaps two pickles: the backward
        graph, and the part of it that higher derivatives need.
        """
        for name in self.names:
            head, _, body = (self.cache.read("programs", name) or b"null").partition(b"\n")
            yield name, json.loads(head), body

    def find(self) -> Found | None:
        for _, head, body in () if self.is_off else self.entries():
            if head and self.sizes.adopt(head["guards"]):
                (programs, _, pickled), lines = body.partition(b"\n"), dict(zip(head["lines"], self.lines))
                traced = _relocated(saving.from_json(programs, TracedPrograms), lines)
                traced = rewritten(traced, self.with_kernel) if self.users_kernels else traced
                kernels = (k for each in (traced.forward, traced.backward) if each for k in each.kernels.values())
                codes = (code for kernel in kernels for each in variants_of(kernel.buckets) for code in each.codes)
                for groups in head["groups"]:
                    count_graph(groups, is_cached=True)
                _log.info("found a graph's programs as %s", self.names[0][:16])
                first = {code: code.name for code in codes if code.name in head["codes"]}
                return Found(
                    traced, first, pickled[: head["pickled"]], pickled[head["pickled"] :], self.users_kernels, lines
                )
        return None

    def note_guards(self) -> bool:
        """Call this after tracing. Returns whether the new guards can be stored, without which the graph cannot be."""
        self.guards = self.sizes.added()
        return self.guards is not None

    def keep(
        self,
        traced: TracedPrograms,
        groups: Sequence[int],
        codes: Sequence[str],
        backward: tuple[BackwardGraph, Examples] | None,
        recall: tuple[Recall, Examples] | None,
    ) -> None:
        """`groups` counts each program's kernels, and `codes` names the code to build before the first call."""
        from fuser.frontend.dynamo.cache import backward_graphs

        if self.is_off or self.guards is None:
            return
        try:
            body = saving.to_json(rewritten(traced, self.without_kernel) if self.users_kernels else traced)
            pickled = backward_graphs.to_bytes(*backward, self.users_kernels) if backward else b""
            recalling = backward_graphs.to_bytes(*recall, ()) if recall else b""
        except (UnsupportedError, pickle.PicklingError, RecursionError) as reason:
            _log.info("a graph is not cached, because %s", reason)
            return
        free = (name for name, head, _ in self.entries() if not head or head["guards"] == self.guards)
        head = json.dumps(
            {"guards": self.guards, "lines": self.lines, "groups": groups, "codes": codes, "pickled": len(pickled)}
        )
        self.cache.write("programs", next(free, self.names[-1]), f"{head}\n{body}\n".encode() + pickled + recalling)

    def without_kernel(self, record: Any) -> Any:
        """A user's kernel cannot be stored, so its position is. Any graph with this key has it at that position."""
        if not (isinstance(record, UsersLaunch) and record.kernel in self.users_kernels):
            return record
        fields = {name: value for name, value in vars(record).items() if name != "kernel"}
        return replace(Call(**fields), op=f"{_LAUNCH}{self.users_kernels.index(record.kernel)}")

    def with_kernel(self, record: Any) -> Any:
        if not (isinstance(record, Call) and record.op.startswith(_LAUNCH)):
            return record
        kernel = self.users_kernels[int(record.op.removeprefix(_LAUNCH))]
        return replace(UsersLaunch(**vars(record), kernel=kernel), op=kernel.name)


def _nodes(module: fx.GraphModule) -> Iterator[fx.Node]:
    """All but the inputs, including the nodes inside branches and loops."""
    graphs = (each.graph for each in module.modules() if isinstance(each, fx.GraphModule))
    return (node for graph in graphs for node in graph.nodes if node.op != "placeholder")


def _relocated(traced: T, lines: Mapping[str, str]) -> T:
    """The same graph may now come from other lines of the user's code."""

    def moved(record: Any) -> Any:
        if not hasattr(record, "line"):
            return record
        return replace(record, line=OR_LINE.join(lines.get(each, each) for each in record.line.split(OR_LINE)))

    return traced if all(old == new for old, new in lines.items()) else rewritten(traced, moved)
