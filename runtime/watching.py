"""What the options `log` and `check_values` do after each instruction."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

import torch


def _spell(value: Any) -> str:
    if not isinstance(value, torch.Tensor):
        return repr(value).partition("\n")[0]
    return f"{str(value.dtype).removeprefix('torch.')}[{', '.join(map(str, value.shape))}]"


def log(instruction: str, values: Mapping[str, Any]) -> None:
    shown = ", ".join(f"{name}: {_spell(value)}" for name, value in values.items())
    print(f"fuser: {instruction}  # {shown}".removesuffix("  # "), file=sys.stderr)


def _fault(value: Any, check: str) -> str | None:
    if not isinstance(value, torch.Tensor) or not (value.is_floating_point() or value.is_complex()) or value.is_meta:
        return None
    numbers = value.coalesce().values() if value.is_sparse else value
    if numbers.layout != torch.strided:
        numbers = numbers.values()
    numbers = numbers.float() if numbers.itemsize == 1 else numbers
    for what, test in (("NaN", torch.isnan), ("infinite", torch.isinf))[: 1 + (check == "finite")]:
        if len(places := test(numbers).nonzero()):
            return f"{len(places)} of the {_spell(value)} elements are {what}, the first at {places[0].tolist()}"
    return None


def check_values(check: str, line: str, results: list[Any], operands: list[Any]) -> None:
    for fault in filter(None, (_fault(each, check) for each in results)):
        inherited = any(_fault(each, check) for each in operands)
        cause = "; an operand already had such a value" * inherited
        raise FloatingPointError(f"{fault}, after {line or 'an unknown line'}{cause}")
