"""Print each kernel's buckets as a Python function, which chooses a variant and launches it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

from fuser.runtime.program.code import Code
from fuser.runtime.program.formula import Formula, checked_name, reads_a_tensor, substitute, to_python
from fuser.runtime.program.records import COUNTERS, Choice, Kernel, Step, StridedView, Variant, variants_of
from fuser.runtime.program.values import Device
from fuser.runtime.python.gpu import counters
from fuser.runtime.python.gpu.tuning import Tuned
from fuser.runtime.python.printing.source import PythonSource, as_sizes, as_tuple
from fuser.runtime.python.support.conversions import to_torch
from fuser.runtime.python.support.products import multiply
from fuser.runtime.toolchain import Toolchain


class Loader:
    """Loads each kernel once for all the printed copies of a program, so that a profile does not time loading."""

    def __init__(self, toolchain: Toolchain) -> None:
        self.toolchain, self.load = toolchain, cache(toolchain.load)


class KernelPrinter:
    """The printed code needs a local variable `threads`, which it passes to C kernels."""

    def __init__(self, source: PythonSource, kernels: Mapping[str, Kernel], loader: Loader) -> None:
        self.source, self.kernels, self.loader = source, kernels, loader
        self.functions = {name: f"kernel_{number}" for number, name in enumerate(kernels)}

    def print_functions(self) -> None:
        for name, kernel in self.kernels.items():
            if not _is_plain(kernel.buckets):
                tuned = {each: self.tuned(kernel, each) for each in variants_of(kernel.buckets) if each.rivals}
                with self.source.under(f"def {self.functions[name]}({_parameters(kernel)})"):
                    self.buckets(kernel, kernel.buckets, tuned)

    def tuned(self, kernel: Kernel, variant: Variant) -> str:
        """Print a function for each distinct rival. Returns the name of a launcher that calls the fastest."""
        source, name = self.source, f"tuned_{len(self.source.lines)}"
        candidates = list(dict.fromkeys([replace(variant, rivals=()), *variant.rivals]))
        for number, candidate in enumerate(candidates):
            with source.under(f"def {name}_{number}({_parameters(kernel)})"):
                self.buckets(kernel, candidate, {})
        identity = " ".join(step.code.name for each in candidates for step in each.steps)
        make = partial(Tuned, identity=identity, device=to_torch(kernel.device), toolchain=self.loader.toolchain)
        source.line(f"{name} = {source.hold(make)}({as_tuple(f'{name}_{i}' for i in range(len(candidates)))})")
        return name

    def launch(self, name: str, arguments: Sequence[Formula], known: dict[str, str] | None = None) -> None:
        """`known` maps the expressions that earlier launches of the block have computed to their locals."""
        kernel = self.kernels[name]
        if isinstance(kernel.buckets, Variant) and _is_plain(kernel.buckets):
            for step in kernel.buckets.steps:
                self.step(step, dict(zip(kernel.parameters, arguments)), kernel.device, known)
        else:
            self.source.line(f"{self.functions[name]}({', '.join(['threads', *map(to_python, arguments)])})")

    def buckets(self, kernel: Kernel, tree: Choice | Variant, tuned: Mapping[Variant, str]) -> None:
        """Each branch returns, so that only the `then` side nests."""
        while isinstance(tree, Choice):
            with self.source.under(f"if {to_python(tree.condition)}"):
                self.buckets(kernel, tree.then, tuned)
            tree = tree.otherwise
        if tree.rivals:
            self.source.line(f"return {tuned[tree]}({_parameters(kernel)})")
            return
        for workspace in tree.workspaces:
            self.source.allocate(workspace)
        for step in tree.steps[: tree.steps_before]:
            self.step(step, {}, kernel.device)
        for product in tree.products:
            self.source.line(f"{self.source.hold(multiply)}({', '.join(map(_viewed, product.views))})")
        for step in tree.steps[tree.steps_before :]:
            self.step(step, {}, kernel.device)
        for delegate in tree.delegates:
            self.launch(delegate.kernel, delegate.arguments)
        self.source.line("return")

    def step(
        self, step: Step, given: Mapping[str, Formula], device: Device, known: dict[str, str] | None = None
    ) -> None:
        source, launch = self.source, self.launcher(step.code)
        arguments = ", ".join(self.once(substitute(each, given), known) for each in step.grid + step.arguments)
        if step.counters:
            source.line(f"{COUNTERS} = {source.hold(partial(counters.current, to_torch(device), step.counters))}()")
        if step.code.target == "cpu":
            source.line(
                f"if status := {launch}(threads, {arguments}): checks.fail({source.hold(step.failures)}, status)"
            )
        elif step.code.target == "interpreter" and step.failures:
            source.line(f"with checks.as_in_eager({source.hold(step.failures)}): {launch}({arguments})")
        else:
            source.line(f"{launch}({arguments})")

    def once(self, formula: Formula, known: dict[str, str] | None) -> str:
        """The Python for a formula. Arithmetic on sizes is assigned to a local, which later launches reuse."""
        if known is None or not isinstance(formula, tuple) or reads_a_tensor(formula):
            return to_python(formula)
        if (text := to_python(formula)) not in known:  # Keyed by text, since 1 == 1.0 in a formula.
            known[text] = f"scalar_{len(known)}"
            self.source.line(f"{known[text]} = {text}")
        return known[text]

    def launcher(self, code: Code) -> str:
        """The name of a global that loads the variant when it is first called, and replaces itself with it."""
        name, namespace, load = self.source.hold(None, code.name), self.source.namespace, self.loader.load

        def load_and_launch(*args: Any) -> Any:
            launch = namespace[name] = load(code)
            return launch(*args)

        namespace[name] = load_and_launch
        return name


def _viewed(view: StridedView) -> str:
    layout = f"{as_sizes(view.shape)}, {as_sizes(view.strides)}, {to_python(view.offset)}"
    return f"reinterpret({checked_name(view.base)}, {layout})"


def _parameters(kernel: Kernel) -> str:
    return ", ".join(["threads", *map(checked_name, kernel.parameters)])


def _is_plain(tree: Choice | Variant) -> bool:
    """Whether there is nothing to choose or allocate. Such a kernel is launched inline, which saves a call."""
    return isinstance(tree, Variant) and not (tree.workspaces or tree.delegates or tree.rivals or tree.products)
