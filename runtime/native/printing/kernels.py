"""Print each kernel as a function, which chooses a variant and launches it."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence

from fuser.runtime.native.printing.formulas import Scope, to_c, value_of
from fuser.runtime.native.printing.launches import Launcher
from fuser.runtime.native.printing.memory import CallMemory, array_of
from fuser.runtime.native.printing.source import Array, Function, Number, Unprintable, Value
from fuser.runtime.plan.arenas import Tenant
from fuser.runtime.program.formula import Formula, checked_name
from fuser.runtime.program.records import Choice, Kernel, Variant, variants_of

LIBRARY_PRODUCT = "a library's matrix product"


class KernelFunctions:
    """All of a library's programs share the functions."""

    def __init__(self, launcher: Launcher, memory: CallMemory) -> None:
        self.launcher, self.memory = launcher, memory
        self.definitions: list[str] = []  # each after those that it calls
        self._names: dict[Hashable, str] = {}
        self._numbers: dict[Kernel, int] = {}
        self._seen: dict[int, tuple[Kernel, int]] = {}  # by `id`, since hashing a kernel visits all its variants

    def call(
        self, name: str, kernels: Mapping[str, Kernel], arguments: Sequence[Formula], scope: Scope, origin: str
    ) -> str:
        """A statement. `origin` is an expression."""
        values = [value_of(each, scope) for each in arguments]
        key = self._number(kernels[name]), *(each.dtype if isinstance(each, Array) else each.kind for each in values)
        if key not in self._names:
            self._names[key] = self._define(kernels[name], kernels, values)
        passed = (each.data if isinstance(each, Array) else each.text for each in values)
        return f"{self._names[key]}({', '.join(['run', origin, *passed])});"

    def _number(self, kernel: Kernel) -> int:
        if id(kernel) not in self._seen:
            self._seen[id(kernel)] = kernel, self._numbers.setdefault(kernel, len(self._numbers))
        return self._seen[id(kernel)][1]

    def _define(self, kernel: Kernel, kernels: Mapping[str, Kernel], values: Sequence[Value]) -> str:
        function, declared, scope = Function(), ["fz_run *run", "const char *origin"], dict[str, Value]()
        for parameter, value in zip(kernel.parameters, values, strict=True):
            local = function.name(checked_name(parameter))
            declared.append(f"char *{local}" if isinstance(value, Array) else f"{value.c_type} {local}")
            scope[parameter] = Array(local, value.dtype) if isinstance(value, Array) else Number(local, value.kind)
        self._tree(function, kernel.buckets, kernels, scope, _height(kernel, kernels))
        name = f"kernel_{len(self.definitions)}"
        self.definitions.append(function.defined(f"__attribute__((noinline)) void {name}({', '.join(declared)})"))
        return name

    def _tree(
        self, function: Function, tree: Choice | Variant, kernels: Mapping[str, Kernel], scope: Scope, height: int
    ) -> None:
        """Each branch returns, so that only the `then` side nests."""
        while isinstance(tree, Choice):
            with function.under(f"if ({to_c(tree.condition, scope).text})"):
                self._tree(function, tree.then, kernels, scope, height)
                function.line("return;")
            tree = tree.otherwise
        if tree.products:
            raise Unprintable(LIBRARY_PRODUCT)
        spaces = tree.workspaces
        places = [Tenant(each, (spaces[i - 1].name,) if i else ()) for i, each in enumerate(spaces)]
        addresses = self.memory.lay_out(function, ("workspaces", height), places, scope)
        scope = {**scope, **{each.name: array_of(each, addresses[each.name], scope) for each in spaces}}
        for step in tree.steps:
            self.launcher.launch(function, step, scope)
        for delegate in tree.delegates:
            function.line(self.call(delegate.kernel, kernels, delegate.arguments, scope, "origin"))


def _height(kernel: Kernel, kernels: Mapping[str, Kernel]) -> int:
    """How deep its delegates go. A kernel's workspaces must not share an arena with theirs."""
    delegates = {each.kernel for variant in variants_of(kernel.buckets) for each in variant.delegates}
    return max((1 + _height(kernels[name], kernels) for name in delegates), default=0)
