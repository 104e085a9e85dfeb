"""What an archive holds, as records, and what its members are called."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, TypeAlias, TypeVar

from fuser.runtime.program.formula import Formula
from fuser.runtime.program.records import Require
from fuser.runtime.program.values import DType

FORMAT, VERSION = "fuser", 1
TOKENIZER, CHAT_TEMPLATE = "text/tokenizer.json", "text/chat_template.jinja"
T = TypeVar("T")


# Arguments and results are trees


@dataclass(frozen=True)
class Slot:
    """One of the program's inputs or outputs."""

    position: int


@dataclass(frozen=True)
class Fixed:
    """An argument that tracing took for a constant."""

    value: Any


@dataclass(frozen=True)
class Branch:
    kind: Literal["tuple", "list", "dict", "namedtuple"]
    children: tuple[Slot | Fixed | Branch, ...]
    keys: tuple[Any, ...] = ()  # one for each child of a dict or a named tuple
    name: str = ""  # of a named tuple. A result's dict that was an object has its class's, as "module:Class".
    takes_any_length: bool = False  # a list argument that the model only appends to
    absent: tuple[str, ...] = ()  # that object's other fields, which were None


Tree: TypeAlias = Slot | Fixed | Branch


@dataclass(frozen=True)
class Operand:
    """Describes an input that the caller gives, for `fuserc`. The program has its own checks."""

    label: str
    dtype: DType | Literal["int", "float", "stack"]
    shape: tuple[int | str, ...]
    example: tuple[int, ...] | int | float  # its shape when traced, or a number's value
    is_written: bool = False
    starts_storage: bool = False  # The model can tell a tensor's storage offset, which must then be 0.


@dataclass(frozen=True)
class ViewStep:
    """`op(tensor, *args, **kwargs)`, or an item of that. A `Slot` among the arguments is a number among the outputs."""

    op: str
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    item: int | None = None


@dataclass(frozen=True)
class ArgumentView:
    """An output that shares memory with an operand, if the operand's strides allow these steps without a copy."""

    output: int
    operand: int
    steps: tuple[ViewStep, ...] = ()


@dataclass(frozen=True)
class Edit:
    """A change to a list, a dict or a dataclass among the caller's arguments."""

    parameter: str
    path: tuple[int, ...]  # from the parameter to the container: the position of the child to take at each level
    action: Literal["set", "delete", "append"]
    key: Any
    value: Slot | Fixed | Branch  # over the program's outputs


@dataclass(frozen=True)
class ModelFacts:
    """What a pipeline asks of a model besides its results. Only `program.module()` reads it."""

    defaults: Mapping[str, Any]  # of the model's parameters
    config: Mapping[str, Any] | None = None
    config_class: str = ""  # as "module:Class"


@dataclass(frozen=True)
class Entry:
    """An entry point. Its program takes the operands, and then the weights."""

    parameters: Mapping[str, Slot | Fixed | Branch]
    by_position: int  # how many of the first parameters can be given without their names
    operands: tuple[Operand, ...]
    weights: tuple[str, ...]
    result: Slot | Fixed | Branch
    dimensions: Mapping[str, tuple[int, int | None]]  # the least and greatest of each name in the operands' shapes
    conditions: tuple[str, ...] = ()  # other conditions on those names, as text for the reader
    # A model that does different things at different sizes has a program for each case. This record is the first case.
    when: Formula = True  # whether this case serves the operands, which it calls x0, x1 and so on
    others: tuple[Entry, ...] = ()
    requires: tuple[Require, ...] = ()  # If no case serves them, the first of these that is broken says why.
    views: tuple[ArgumentView, ...] = ()
    edits: tuple[Edit, ...] = ()
    model: ModelFacts | None = None

    @property
    def cases(self) -> tuple[Entry, ...]:
        return self, *self.others

    @property
    def written(self) -> list[int]:
        """The positions of the operands that any case writes."""
        return sorted({i for case in self.cases for i, each in enumerate(case.operands) if each.is_written})


@dataclass(frozen=True)
class Weight:
    """A parameter, buffer or constant. It is stored as it lies in memory: `weight.permute(order)` is contiguous."""

    names: tuple[str, ...]  # several, if it is tied
    dtype: DType
    shape: tuple[int, ...]
    order: tuple[int, ...]
    key: str  # in the safetensors member. A weight and its transpose have the same one.
    in_state_dict: bool  # Only such a weight can be left out of the file.
    is_state: bool = False  # The program writes it, so each instance has a copy.
    is_blank: bool = False  # state that is not stored, since it starts as zeros

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return tuple(self.shape[dim] for dim in self.order)

    @property
    def strides(self) -> tuple[int, ...]:
        return strides_of(self.shape, self.order)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def strides_of(shape: tuple[int, ...], order: tuple[int, ...]) -> tuple[int, ...]:
    strides, step = [0] * len(shape), 1
    for dim in reversed(order):
        strides[dim], step = step, step * shape[dim]
    return tuple(strides)


@dataclass(frozen=True)
class Obstacle:
    """Something in a target's programs that only PyTorch can run."""

    op: str  # "aten.sort.default", or words such as "a library's matrix product"
    line: str = ""  # in the user's code


@dataclass(frozen=True)
class Target:
    kernels: Mapping[str, Mapping[str, int]]  # each function, with Triton's launch and scratch fields
    operators: Mapping[str, str]  # each unfused op, with its schema
    platform: str = ""  # of C kernels: "Linux x86_64"
    instruction_sets: tuple[str, ...] = ()  # of C kernels, from the baseline up
    libraries: tuple[tuple[str, ...], ...] = ()  # only without `interface`: the names of the C kernels in each library
    interface: int = 0  # the version of the C interface of the target's one library, or 0 if it has none
    obstacles: tuple[Obstacle, ...] = ()  # If there are any, that library holds only the kernels.


@dataclass(frozen=True)
class TokenRules:
    """What stops a sequence, and which tokens may come next. The fields mean what `transformers`' of those names do."""

    eos_token_id: tuple[int, ...] = ()
    pad_token_id: int | None = None
    decoder_start_token_id: int | None = None
    forced_bos_token_id: int | None = None
    forced_eos_token_id: tuple[int, ...] = ()
    suppress_tokens: tuple[int, ...] = ()
    begin_suppress_tokens: tuple[int, ...] = ()
    bad_words_ids: tuple[tuple[int, ...], ...] = ()
    min_length: int = 0
    min_new_tokens: int = 0
    no_repeat_ngram_size: int = 0
    repetition_penalty: float = 1.0


@dataclass(frozen=True)
class Generation:
    """Marks the file of a language model, whose entry points are `seek`, `read`, `step` and perhaps `encode`."""

    max_length: int
    max_batch: int
    vocabulary: int  # how many tokens the decoder knows
    rules: TokenRules
    encoder_input: str = ""  # its name in `generate`, if the model has an encoder
    encoder_vocabulary: int = 0  # if that input is tokens
    has_tokenizer: bool = False
    has_chat_template: bool = False
    special_tokens: Mapping[str, str] = field(default_factory=dict)  # the template's variables, such as `bos_token`


@dataclass(frozen=True)
class Manifest:
    format: str
    version: int
    built_with: Mapping[str, str]
    entries: Mapping[str, Entry]
    targets: Mapping[str, Target]
    weights: tuple[Weight, ...]
    unused: tuple[str, ...] = ()  # names in the model's state dict that no entry point reads
    generation: Generation | None = None


@dataclass(frozen=True)
class Archive(Generic[T]):
    """A file's contents in memory. `T` is what holds a weight: a `memoryview` of its bytes, or a tensor."""

    manifest: Manifest
    members: Mapping[str, bytes]  # programs, sources and binaries
    tensors: Mapping[str, T]  # by `Weight.key`, and contiguous. A weight that was left out is absent.
    origin: str  # what messages call it


def program_member(target: str, entry: str, case: int) -> str:
    return f"programs/{target}/{entry}{f'.{case}' if case else ''}.json"


def kernel_member(target: str, kernel: str, extension: str) -> str:
    return f"kernels/{target}/{kernel}.{extension}"


def library_member(number: int, instruction_set: str) -> str:
    return f"kernels/cpu/library{number}.{instruction_set}.so"


def native_member(target: str) -> str:
    return f"native/{target}.so"


def source_member(target: str, kernel: str) -> str:
    return kernel_member(target, kernel, "c" if target == "cpu" else "py")


def members_of(manifest: Manifest) -> set[str]:
    names = {
        program_member(target, name, case)
        for target in manifest.targets
        for name, entry in manifest.entries.items()
        for case in range(len(entry.cases))
    }
    for name, target in manifest.targets.items():
        names |= {source_member(name, kernel) for kernel in target.kernels}
        names |= {library_member(n, each) for n in range(len(target.libraries)) for each in target.instruction_sets}
        if target.interface:
            names.add(native_member(name))
        if name != "cpu":
            names |= {kernel_member(name, kernel, each) for kernel in target.kernels for each in ("ptx", "cubin")}
    if generation := manifest.generation:
        texts = {TOKENIZER: generation.has_tokenizer, CHAT_TEMPLATE: generation.has_chat_template}
        names |= {name for name, is_held in texts.items() if is_held}
    return names


def obstacles_of(target: Target) -> tuple[Obstacle, ...]:
    """What keeps a target from running without PyTorch. If there is nothing, the target is *standalone*."""
    if target.interface or target.obstacles:
        return target.obstacles
    return tuple(map(Obstacle, target.operators)) or (Obstacle("a program that was exported with no executor in C"),)
