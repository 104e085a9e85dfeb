"""ATen ops in a built graph: choosing the overload, and applying it by its rule or else unfused."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fuser.aten.rules import Unfusible, rule_for
from fuser.aten.rules.registry import LibraryIsFaster
from fuser.frontend.builder.operations import products  # noqa: F401  (importing it adds its ops to COMPOSITES)
from fuser.frontend.builder.operations.composites import COMPOSITES
from fuser.frontend.builder.operations.emitter import BuiltEmitter
from fuser.frontend.builder.operations.inference import infer_shapes
from fuser.frontend.builder.operations.trials import ask_eager, stand_ins, try_op
from fuser.graph.calls import add_call
from fuser.graph.ir import Value, leaves, map_leaves
from fuser.graph.primitives import dtypes
from fuser.runtime.errors import UsageError
from fuser.symbolic import sizes
from fuser.torch_private import operators

# Prefixes of the ops whose weights must have one element for each channel. Their rules would let a weight broadcast.
PER_CHANNEL = ("_native_batch_norm_legit", "native_group_norm", "nll_loss", "cross_entropy_loss")


def _overload(b: BuiltEmitter, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    found: Any = functools.reduce(getattr, name.split("."), torch.ops)
    if operators.schema_of(found) is not None:
        return found
    trial_args, trial_kwargs = stand_ins(b, (args, kwargs), 1, "meta")
    try:
        return operators.resolve_overload(found, trial_args, trial_kwargs)
    except RuntimeError:
        # Resolving refuses one number for a list of sizes, though calling takes it.
        for overload in (getattr(found, each) for each in found.overloads()):
            with contextlib.suppress(UsageError, RuntimeError):
                return operators.resolve_overload(found, *_arranged(overload, trial_args, trial_kwargs))
        raise


def _arranged(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """The arguments as the op's schema has them: by position wherever they can be, and lists as lists."""
    schema = operators.schema_of(op)
    if schema.is_mutable:
        raise UsageError("ops that write to their operands cannot be built; use the form that returns a new tensor")
    positional, named = list(args), dict(kwargs)
    parameters = [each for each in schema.arguments if not each.kwarg_only]
    if len(args) > len(parameters):
        raise UsageError(f"it takes {len(parameters)} arguments by position, but was given {len(args)}")
    for parameter in parameters[len(args) :]:
        if parameter.name not in named and not parameter.has_default_value():
            raise UsageError(f"the argument {parameter.name!r} is missing")
        positional.append(named.pop(parameter.name, parameter.default_value))
    for position, parameter in enumerate(parameters):
        if isinstance(parameter.type, torch.ListType) and not isinstance(positional[position], tuple | list):
            positional[position] = [positional[position]] * (parameter.N or 1)
    return positional, named


def call_aten(b: BuiltEmitter, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    op = _overload(b, name, args, kwargs)
    args, kwargs = _arranged(op, args, kwargs)
    short, overload = operators.names_of(op)
    rule = rule_for(short, overload) or COMPOSITES.get(f"{short}.{overload or 'default'}") or COMPOSITES.get(short)
    operands = [each for each in leaves((args, kwargs)) if isinstance(each, Value)]
    types = [
        *(each.dtype for each in operands),
        *(each for each in leaves((args, kwargs)) if isinstance(each, torch.dtype)),
    ]
    refusal = Unfusible("fuser has no rule for it")
    if rule is not None and op.namespace == "aten" and all(each in dtypes.SPELLINGS for each in types):
        try:
            return _fused(b, rule, op, args, kwargs)
        except Unfusible as unfusible:
            refusal = unfusible
    return _unfused(b, op, args, kwargs, refusal)


def _fused(b: BuiltEmitter, rule: Callable[..., Any], op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Apply a rule. Rules assume arguments that eager accepts, so the op is also tried in eager, on stand-ins."""

    def one_element(item: Any) -> Any:
        return b.new_buffer(item.dtype, [1] * item.rank) if isinstance(item, Value) else item

    parameters = operators.schema_of(op).arguments
    if torch.Tag.pointwise in op.tags and not any(str(each.type) == "List[int]" for each in parameters):
        small_args, small_kwargs = map_leaves(one_element, (args, kwargs))
        try_op(b, op, small_args, small_kwargs, devices=("cpu",))
        return rule(b, *args, **kwargs)
    known = len(b.conditions)
    _require_sizes(b, operators.names_of(op)[0], dict(zip((each.name for each in parameters), args)))
    try:
        results = rule(b, *args, **kwargs)
    except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError, StopIteration) as error:
        if not isinstance(error, UsageError):
            try_op(b, op, args, kwargs)  # PyTorch says better what is wrong.
        raise
    made = [each for each in leaves(results) if isinstance(each, Value)]
    for size in (size for each in made for size in each.shape):
        b.require_at_most(0, size, "a size must be at least {}, but would be {}")
    ask_eager(b, op, args, kwargs, made, b.conditions[known:])
    return results


def _require_sizes(b: BuiltEmitter, name: str, given: dict[str, Any]) -> None:
    """Emit the checks on sizes that eager makes and the rule does not."""
    must_be_positive = (
        ("stride", "kernel_size", "dilation") if "pool" in name else ("step",) if name == "unfold" else ()
    )
    for word in must_be_positive:
        for size in leaves(given.get(word, ())):
            b.require_at_most(1, size, f"the {word} must be at least {{}}, but is {{}}")
    shape = given.get("normalized_shape")
    if name.startswith(PER_CHANNEL):
        x = next(iter(given.values()))
        shape = x.shape[1:2] or x.shape
    for word in ("weight", "bias", "running_mean", "running_var") if shape else ():
        if isinstance(given.get(word), Value):
            for pair in zip(shape or (), given[word].shape):
                b.require_equal(*pair, f"a dimension of size {{}} has a {word} of size {{}}")


def _unfused(b: BuiltEmitter, op: Any, args: Sequence[Any], kwargs: dict[str, Any], refusal: Unfusible) -> Any:
    returned, device = try_op(b, op, args, kwargs)
    known = len(b.learned)
    inferred = infer_shapes(b, op, args, kwargs)
    shapes = inferred and iter(inferred)
    symbolic = any(sizes.symbols_of(each.shape if isinstance(each, Value) else each) for each in leaves((args, kwargs)))
    if any(each.name == "device" for each in operators.schema_of(op).arguments):
        kwargs = {**kwargs, "device": b.device}

    results = []
    for path, example in operators.with_paths(returned):
        if isinstance(example, torch.Tensor):
            fixed = device == "meta" and not symbolic
            shape = next(shapes) if shapes else [size if fixed else b.new_symbol() for size in example.shape]
            results.append((path, b.new_buffer(example.dtype, shape)))
        elif example is not None:
            results.append((path, b.new_symbol("float" if isinstance(example, float) else "int")))
    args, kwargs = map_leaves(lambda each: b.in_memory(each) if isinstance(each, Value) else each, (args, kwargs))
    call = add_call(b, op, args, kwargs, results, str(refusal), from_data=len(b.learned) > known)
    call.attrs = {**call.attrs, "by_choice": isinstance(refusal, LibraryIsFaster)}
    for position, (path, example) in enumerate(pair for pair in operators.with_paths(returned) if pair[1] is not None):
        value = results[position][1]
        is_a_part = isinstance(value, Value) and value.base and value.base.dtype.is_complex != value.dtype.is_complex
        if is_a_part or (isinstance(example, torch.Tensor) and example.is_neg()):
            # It may be a lazily negated view, whose sign a kernel would not see.
            results[position] = path, b.new_buffer(value.dtype, value.shape)
            add_call(b, torch.ops.aten.clone.default, [value], {}, [((), results[position][1])], "it settles a sign")
    return [value for _, value in results] if isinstance(returned, tuple | list) else results[0][1] if results else []
