"""What AOTAutograd has found out about the inputs and outputs of the forward graph that is being compiled.

That graph's outputs are: the new values of the inputs that are updated outside it, then the user's results, then the
hidden bases of any results that are views of one another.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch._functorch._aot_autograd.schemas import OutputType
from torch._guards import TracingContext


def _metadata() -> Any:
    return TracingContext.get().fw_metadata


def _tensor_results(first: int = 0) -> dict[int, Any]:
    """By position, counted from `first`."""
    results = enumerate(_metadata().output_info, first)
    return {position: result for position, result in results if issubclass(result.raw_type, torch.Tensor)}


def tokens() -> int:
    """How many inputs and outputs come before all others, to order the ops with effects."""
    return len(_metadata().tokens)


def mutated_inputs() -> list[int]:
    return [position for position, given in enumerate(_metadata().input_info) if given.mutates_data]


def versioned_inputs() -> list[int]:
    """The inputs that the graph itself writes, and that autograd must know to have changed."""
    return list(_metadata().mutated_graph_handled_indices_seen_by_autograd)


def dynamic_dimensions() -> dict[int, tuple[int, ...]]:
    """For each result that has any, the dimensions whose sizes are symbolic."""
    results = _tensor_results().items()
    return {position: tuple(sorted(result.dynamic_dims)) for position, result in results if result.dynamic_dims}


def needs_wrappers() -> bool:
    """Whether AOTAutograd has work to do at each call: to write an input or rebuild a view outside the graph, say."""
    metadata = _metadata()
    return bool(
        metadata.mutated_inp_runtime_indices
        or metadata.aliased_out_indices
        or metadata.tokens
        or metadata.grad_enabled_mutation is not None
        or metadata.is_rng_op_functionalized
        or TracingContext.get().guards_context.aotautograd_guards
    )


def take_over_sole_views() -> list[int]:
    """The outputs that are memory of their own as far as the caller knows. AOTAutograd then leaves them alone.

    It would give those that are views a new version counter, which hides a write to memory that is saved.
    """
    metadata = _metadata()
    metadata.unsafe_view_out_indices, metadata.num_unsafe_view_outputs = [], 0
    first = len(metadata.tokens) + metadata.num_mutated_inp_runtime_indices
    kinds = OutputType.non_alias, OutputType.unsafe_view_alias
    return [position for position, result in enumerate(metadata.output_info, first) if result.output_type in kinds]


def rebuild_views_from_strides() -> None:
    """Have AOTAutograd rebuild each returned view of an input from its sizes, strides and offset.

    It would repeat the user's view ops, and apply them to the common base of overlapping arguments, though the user
    applied them to one argument. With `x = base[2:]`, the result `x[:3]` would come back as `base[:3]`.
    """
    results = _metadata().output_info
    for position, result in enumerate(results):
        if result.output_type in (OutputType.alias_of_input, OutputType.is_input):
            results[position] = replace(result, view_meta_sequence=None)


def rebuild_views_from_their_base() -> None:
    """Have AOTAutograd rebuild a view of another result without the view ops that made that result.

    It would apply those twice. With `h = t.T`, the result `h.detach()` would come back as `h.T`. So would `h[0]` as
    `h.T[0]`, once `totals._as_a_base` has made `h` a base.
    """
    for result in _metadata().output_info:
        views = result.view_meta_sequence
        if views is None or result.output_type is not OutputType.alias_of_intermediate_base_is_user_output:
            continue
        ops = [type(view).__name__.removesuffix("_ViewMeta") for view in views.sequence]
        if result.requires_grad:
            last_base = max((i for i, op in enumerate(ops) if op == "_unsafe_view"), default=-1)
            views.sequence = views.sequence[last_base + 1 :]
        else:  # Its base is a result with the same sizes, strides and offset, so only the dtype can differ.
            views.sequence = [view for view, op in zip(views.sequence, ops) if op == "view_dtype"][-1:]


class ForwardOutputs(NamedTuple):
    total: int
    updates: int  # how many come before the user's results
    differentiable: tuple[int, ...]  # the positions of those whose gradients backward takes
    constant: tuple[int, ...]  # and of the user's tensors that need no gradient


def outputs() -> ForwardOutputs:
    metadata = _metadata()
    updates = [metadata.input_info[position] for position in metadata.mutated_inp_runtime_indices]
    results = _tensor_results(len(updates))
    first_base = len(updates) + len(metadata.output_info)
    bases = range(first_base, first_base + metadata.num_intermediate_bases)
    differentiable = (
        *(position for position, update in enumerate(updates) if update.mutates_data and update.requires_grad),
        *(position for position, result in results.items() if _has_own_gradient(result)),
        *bases,
    )
    constant = tuple(position for position, result in results.items() if not result.requires_grad)
    return ForwardOutputs(bases.stop, len(updates), differentiable, constant)


def other_outputs() -> tuple[list[int], list[int]]:
    """The inputs whose new values come before the results, and for each hidden base, a result that is a view of it."""
    metadata, first_view = _metadata(), OutputType.alias_of_intermediate_save_as_output
    based = [position for position, result in enumerate(metadata.output_info) if result.output_type is first_view]
    return list(metadata.mutated_inp_runtime_indices), based


def _has_own_gradient(result: Any) -> bool:
    """Any other view is rebuilt from its base outside the graph, so its gradient arrives through the base."""
    kinds = OutputType.non_alias, OutputType.unsafe_view_alias, OutputType.custom_function_view
    return result.output_type in kinds and getattr(result, "requires_grad_for_backward", result.requires_grad)


def recording_views(run: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
    """With no backward graph, AOTAutograd would remake a returned view of an input with `as_strided`.

    That has another gradient if the input's elements overlap.
    """
    if not any(result.requires_grad and result.base_idx is not None for result in _metadata().output_info):
        return run

    def recorded(args: list[Any]) -> Any:
        with torch.autograd._force_original_view_tracking(True):
            return run(args)

    return recorded
