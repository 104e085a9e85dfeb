"""Print a plan as straight-line Python, with one function for the program and one for each block."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

import torch

from fuser.runtime.plan.accesses import written
from fuser.runtime.plan.listing import origin_of
from fuser.runtime.plan.tasks import COMPUTE, POOL, Enter, Leave, Mode, Plan, Task
from fuser.runtime.program.formula import checked_name, to_python
from fuser.runtime.program.records import Collective, Feed, Launch, Program, View, Wait
from fuser.runtime.program.values import Device
from fuser.runtime.python.gpu.devices import Cuda
from fuser.runtime.python.gpu.lanes import Lanes
from fuser.runtime.python.observing.watching import Watcher, watched
from fuser.runtime.python.printing.instructions import InstructionPrinter
from fuser.runtime.python.printing.kernels import KernelPrinter, Loader
from fuser.runtime.python.printing.source import PythonSource, as_names, as_sizes
from fuser.runtime.python.support.conversions import to_torch
from fuser.torch_private.running import profiler_span


def print_program(
    program: Program,
    plan: Plan,
    device: Device | None,
    loader: Loader,
    accelerator: Cuda,
    trust_inputs: bool,
    watchers: Sequence[Watcher] = (),
    names_kernels: bool = False,
) -> PythonSource:
    """Source that defines `run(args)`. With `names_kernels`, each launch is a span in PyTorch's profiler."""
    printer = _Printer(program, device, loader, accelerator, watchers, names_kernels)
    printer.print_program(plan, trust_inputs)
    return printer.source


class _Printer:
    def __init__(
        self,
        program: Program,
        device: Device | None,
        loader: Loader,
        accelerator: Cuda,
        watchers: Sequence[Watcher],
        names_kernels: bool,
    ) -> None:
        self.program, self.device, self.accelerator = program, device, accelerator
        self.watchers, self.names_kernels = watchers, names_kernels
        self.source = PythonSource()
        self.source.namespace |= {checked_name(name): to_torch(value) for name, value in program.constants.items()}
        self.kernels = KernelPrinter(self.source, program.kernels, loader)
        self.instructions = InstructionPrinter(self.source, self.kernels)
        self.blocks: list[Plan] = []  # each is printed as `block_<its place here>`

    def print_program(self, plan: Plan, trust_inputs: bool) -> None:
        source = self.source
        self.kernels.print_functions()
        with source.under("def run(args)"):
            fed_and_written = self.prologue(plan, trust_inputs)
            with self.on(self.device) if self.device else nullcontext():
                _BlockPrinter(self, plan).print(fed_and_written)
        for number, block in enumerate(self.blocks):  # Printing a block appends the blocks inside it.
            with source.under(f"def block_{number}{as_names(block.tasks[0].access.defines)}"):
                _BlockPrinter(self, block).print()

    def on(self, device: Device) -> AbstractContextManager[None]:
        return self.source.under(f"with {self.source.hold(self.accelerator)}.on({self.source.hold(to_torch(device))})")

    def prologue(self, plan: Plan, trust_inputs: bool) -> list[str]:
        """Unpack and check the inputs. Returns those that the program writes, which may have to be copied back."""
        line, hold, inputs = self.source.line, self.source.hold, self.program.inputs
        checked = [] if trust_inputs else inputs
        if not trust_inputs:
            line(f"if len(args) != {len(inputs)}: checks.check_count({hold(inputs)}, args)")
        line(f"{as_names(each.name for each in inputs)} = args")
        line("args.clear()")
        for each in checked:
            if each.expected:
                is_dense = f"isinstance({each.name}, torch.Tensor) and {each.name}.layout is {hold(torch.strided)}"
                is_usable = f"{is_dense} and {each.name}.dim() == {len(each.expected.shape)}"
                line(f"if not ({is_usable}): checks.refuse_tensor({each.name}, {hold(each)})")
            elif each.number or each.is_stack:
                line(f"{each.name} = checks.check_{'number' if each.number else 'stack'}({each.name}, {hold(each)})")
        for instruction in (*self.program.symbols, *(() if trust_inputs else self.program.ranges)):
            self.instructions.print(instruction)
        changed = written(task.access for task in sorted(plan.tasks, key=lambda task: task.number))
        fed = [Feed(each.expected, f"argument {each.label!r}") for each in checked if each.expected]
        for feed in fed:
            if feed.tensor.name in changed:
                line(f"given_{feed.tensor.name} = {feed.tensor.name}")
            self.instructions.print(feed)
            if feed.tensor.name in changed:
                line(f"fed_{feed.tensor.name} = {feed.tensor.name}")
        return [feed.tensor.name for feed in fed if feed.tensor.name in changed]


class _BlockPrinter:
    def __init__(self, printer: _Printer, plan: Plan) -> None:
        self.printer, self.source, self.tasks = printer, printer.source, plan.tasks
        self.by_number = {task.number: task for task in plan.tasks}
        self.allocated = {each.name: each for task in plan.tasks for each in task.access.allocates}
        # A view that only our own instructions see is made by `reinterpret`, which is faster than `as_strided`.
        self.exposed = {name for task in plan.tasks if task.access.keeps for name in task.access.reads}
        self.exposed.update(task.access.base for task in plan.tasks)
        self.side_streams: dict[str, int] = {}
        for task in plan.tasks:
            if task.mode is not Mode.HOST and task.lane != COMPUTE:
                self.side_streams[task.lane] = self.side_streams.get(task.lane) or task.hints.stream_priority
        self.stream = COMPUTE
        self.scalars: dict[str, str] = {}  # the local that holds each expression that a launch has needed

    def print(self, fed_and_written: Iterable[str] = ()) -> None:
        source, line, hold = self.source, self.source.line, self.source.hold
        if any(isinstance(task.instruction, Launch) for task in self.tasks):
            line("threads = torch.get_num_threads()")
        streams = self.side_streams if self.side_streams or any(task.records for task in self.tasks) else None
        needs_lanes = streams is not None or any(
            t.lane == POOL or isinstance(t.instruction, Collective) for t in self.tasks
        )
        lanes = f"with {hold(Lanes)}({hold(self.printer.accelerator)}, {hold(streams)}) as lanes"
        with source.under(lanes) if needs_lanes else nullcontext():
            for task in self.tasks:
                source.origin = origin_of(task)
                self.task(task)
            for name in fed_and_written:
                line(f"if fed_{name} is not given_{name}: checks.copy_back(given_{name}, fed_{name})")
            end = self.tasks[-1].instruction
            assert isinstance(end, Leave)
            line(f"return {source.argument(list(end.outputs))}")

    def task(self, task: Task) -> None:
        line = self.source.line
        self.meet(task)
        if task.lane == POOL:  # Default arguments keep the operands alive after this function's `del`.
            operands = ", ".join(f"{name}={name}" for name in map(checked_name, dict.fromkeys(task.access.uses)))
            with self.source.under(f"def work({operands})"):
                self.work(task)
                line(f"return {as_names(task.access.defines)}")
            line(f"lanes.submit({task.number:d}, work); del work")
        elif not isinstance(task.instruction, Enter | Leave):
            self.work(task)
            self.follow_collective(task)
        if task.records:
            line(f"event_{task.number:d} = lanes.stream.record_event()")
        if task.frees:
            line(f"del {', '.join(map(checked_name, task.frees))}")

    def meet(self, task: Task) -> None:
        """Print the joins, the change of stream and the waits that come before a task."""
        source, line = self.source, self.source.line
        for joined in map(self.by_number.__getitem__, task.joins):
            if joined.lane == POOL:
                origin, source.origin = source.origin, ""
                line(f"{as_names(joined.access.defines)} = lanes.join({joined.number:d})")
                source.origin = origin
            else:
                line(f"event_{joined.number:d}.synchronize()")
        if task.mode is not Mode.HOST and task.lane != self.stream:
            self.stream = task.lane
            line(f"lanes.use({source.hold(task.lane)})")
        for number in task.waits:
            line(f"lanes.stream.wait_event(event_{number:d})")
        if task.shares:
            line(f"lanes.share{as_names(task.shares)}")

    def work(self, task: Task) -> None:
        instruction, device, main = task.instruction, task.access.device, self.printer.device
        if isinstance(instruction, View) and instruction.result.name not in self.exposed:
            result, offset = instruction.result, to_python(instruction.offset)
            layout = f"{as_sizes(result.shape)}, {as_sizes(result.strides)}, {offset}"
            with self.watched(task):
                self.source.line(
                    f"{checked_name(result.name)} = reinterpret({checked_name(instruction.base)}, {layout})"
                )
            return
        is_elsewhere = main is not None and device is not None and device.type == main.type and device != main
        with self.printer.on(device) if device and is_elsewhere and not task.blocks else nullcontext():
            self.provide_memory(task)
            first = len(self.printer.blocks)
            self.printer.blocks += task.blocks
            blocks = [f"block_{first + i}" for i in range(len(task.blocks))]
            with self.watched(task):
                self.printer.instructions.print(instruction, blocks, None if task.lane == POOL else self.scalars)

    def provide_memory(self, task: Task) -> None:
        for tensor in task.access.allocates:
            if (dead := task.takes.get(tensor.name)) is None:
                self.source.allocate(tensor)
                continue
            old, memory = self.allocated.get(dead), checked_name(dead)
            if old is None or (old.shape, old.strides) != (tensor.shape, tensor.strides):
                memory = f"reinterpret({memory}, {as_sizes(tensor.shape)}, {as_sizes(tensor.strides)}, 0)"
            self.source.line(f"{checked_name(tensor.name)} = {memory}")

    def follow_collective(self, task: Task) -> None:
        if isinstance(task.instruction, Collective):
            for name in map(checked_name, task.access.defines):
                self.source.line(f"lanes.unwaited['{name}'] = {name}")
        elif isinstance(task.instruction, Wait):
            self.source.line(f"lanes.unwaited.pop('{checked_name(task.access.base)}', None)")

    @contextmanager
    def watched(self, task: Task) -> Iterator[None]:
        source, access, watchers = self.source, task.access, self.printer.watchers
        with ExitStack() as under:
            if watchers:
                known = _by_name([*access.uses, *(each.name for each in access.allocates)])
                watch = f"{source.hold(watched)}({source.hold(watchers)}, {source.hold(task)}, {known})"
                under.enter_context(source.under(f"with {watch} as values"))
            if self.printer.names_kernels and isinstance(task.instruction, Launch):
                span = f"{source.hold(profiler_span)}({source.hold(task.instruction.kernel)})"
                under.enter_context(source.under(f"with {span}"))
                source.line("pass")  # A kernel may have no work.
            yield
            if watchers:
                source.line(f"values |= {_by_name(access.defines)}")


def _by_name(names: Iterable[str]) -> str:
    return "{" + ", ".join(f"'{name}': {name}" for name in map(checked_name, dict.fromkeys(names))) + "}"
