"""Write a short script that reproduces a fault, and beside it the tensors that it needs.

If a few of PyTorch's ops compile to a wrong kernel by themselves, the script calls those. Otherwise it launches the
saved kernel. A user's text goes into the script only as a literal.
"""

from __future__ import annotations

import itertools
import math
import operator
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import fx

from fuser.aten.importer.sources import users_line
from fuser.runtime.python import saving
from fuser.tools.verifying.aten_ops import AtenOps, callable_of
from fuser.tools.verifying.checking import Fault

MOST_TRIED = 40  # ops, each by itself
MOST_STATEMENTS, WIDEST_OPERAND = 13, 160

_WITH_OPS = """\
# fuser's kernel {kernel} differs from eager.
# This exits with status 1 for as long as it does.
from pathlib import Path

import torch

import fuser

aten = torch.ops.aten

{function}

operands = torch.load(Path(__file__).with_suffix(".pt"))
result = fuser.verify(ops, operands, {options})
print(result)
raise SystemExit(not result.ok)
"""
_WITH_KERNEL = """\
# fuser's kernel {kernel} differs from eager.
# This launches it, from the source that fuser generated, and exits with status 1 if it is wrong.
from pathlib import Path

import torch

from fuser.runtime.program import records
from fuser.runtime.python import executor, saving

launch, operands, expected, allowed = torch.load(Path(__file__).with_suffix(".pt"))
launch = saving.from_json(launch, records.Program)
launch.constants.update(operands)
(got,) = executor.Executor(launch)()
is_same = (got == expected.to(got.dtype)) | (got.isnan() & expected.isnan())
wrong = ~(is_same | ((got.double() - expected).abs() <= allowed))
print(f"{{wrong.sum()}} of {{wrong.numel()}} elements are wrong:", got[wrong][:4], "in place of", expected[wrong][:4])
raise SystemExit(bool(wrong.any()))
"""


def _literal(value: Any) -> str:
    if isinstance(value, torch.device):
        return repr(str(value))
    return f"float('{value}')" if isinstance(value, float) and not math.isfinite(value) else repr(value)


def _function(ops: AtenOps, operands: Sequence[Any]) -> str | None:
    """The source of a function that runs the ops. None if it would be too long, or would need a custom op."""
    values = ops.values(operands)
    tensors = [each for each in ops.given if torch.is_tensor(values[each])]
    text = {each: _literal(value) for each, value in values.items() if isinstance(value, int | float)}
    text |= {each: f"x{number}" for number, each in enumerate(tensors)}
    statements: list[str] = []

    def spell(item: Any) -> str:
        if isinstance(item, tuple | list):
            return f"[{', '.join(map(spell, item))}]"
        return text[item] if isinstance(item, fx.Node) else _literal(item)

    for node in (each for each in ops.nodes if each not in text):
        op, arguments = (
            callable_of(node),
            [*map(spell, node.args), *(f"{k}={spell(v)}" for k, v in node.kwargs.items())],
        )
        if op is not operator.getitem and not str(op).startswith("aten."):
            return None
        name = str(op).removesuffix(".default")
        text[node] = "{}[{}]".format(*arguments) if op is operator.getitem else f"{name}({', '.join(arguments)})"
        is_shared = sum(each in values for each in node.users) + (node in ops.results) > 1
        if is_shared or len(text[node]) > (48 if len(ops.nodes) <= MOST_STATEMENTS else WIDEST_OPERAND):
            statements.append(f"    v{len(statements)} = {text[node]}")
            text[node] = f"v{len(statements) - 1}"
    lines = [
        f"def ops({', '.join(map(spell, tensors))}):",
        *statements,
        f"    return {', '.join(map(spell, ops.results))}",
    ]
    return "\n".join(lines) if len(statements) < MOST_STATEMENTS else None


def _contents(fault: Fault, options: Mapping[str, Any], is_wrong: Callable[..., bool]) -> tuple[str, Any, str]:
    alone = (each for ops, operands in fault.as_aten[:1] for each in ops.one_by_one(operands))
    for ops, operands in itertools.chain(itertools.islice(alone, MOST_TRIED), fault.as_aten):
        tensors = [each.detach() for each in operands if torch.is_tensor(each)]
        if function := _function(ops, operands):
            exec(function, namespace := {"torch": torch, "aten": torch.ops.aten})
            if is_wrong(namespace["ops"], tensors, **options):
                keywords = ", ".join(f"{name}={value!r}" for name, value in options.items())
                return (
                    _WITH_OPS.format(kernel=fault.kernel, function=function, options=keywords),
                    tensors,
                    users_line(ops.results[0]),
                )
    program = fault.as_program
    given = {name: each.detach() if torch.is_tensor(each) else each for name, each in program.constants.items()}
    saved = saving.to_json(replace(program, constants=dict.fromkeys(given, 0)))
    return _WITH_KERNEL.format(kernel=fault.kernel), (saved, given, *fault.mismatch[:2]), ""


def write_script(fault: Fault, options: Mapping[str, Any], is_wrong: Callable[..., bool]) -> tuple[Path, str]:
    """Returns the script, and the user's line for its last op if there is one.

    `is_wrong` takes a function, its arguments and the options.
    """
    script, data, line = _contents(fault, options, is_wrong)
    path = Path(tempfile.mkdtemp(prefix="fuser-verify-"), "reproduce.py")
    path.write_text(script)
    torch.save(data, path.with_suffix(".pt"))
    return path, line
