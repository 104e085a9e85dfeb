"""A report as one HTML file. The template escapes all that it is given."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Sequence

import jinja2

from fuser.pipeline import Compilation
from fuser.runtime.program.code import Code
from fuser.runtime.toolchain import run_parallel
from fuser.tools.explaining import drawing
from fuser.tools.explaining.findings import Findings, legend
from fuser.tools.explaining.text import traffic_of
from fuser.tools.terminal import in_bytes, short_line


def _parts(code: Code) -> tuple[str, str]:
    """The source in two parts: the comments and helpers at its top, and the kernel itself."""
    found = re.search(r"^.*\bfn_\w+" if code.target == "cpu" else r"^@triton", code.source, re.MULTILINE)
    start = found.start() if found else 0
    return code.source[:start], code.source[start:]


def render(title: str, found: Findings, graphs: Sequence[tuple[bool, Compilation]]) -> str:
    """`graphs` holds pairs of (is it a backward graph, its compilation)."""
    jobs = {code: functools.partial(row.resources, code) for row in found.kernels for code in row.codes}
    resources = dict(zip(jobs, run_parallel(list(jobs.values()), os.cpu_count() or 1, "fuser: counting registers")))
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        trim_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters |= {"bytes": in_bytes, "short": short_line, "parts": _parts}
    return environment.get_template("page.html").render(
        title=title,
        found=found,
        numbers={row.name: number for number, row in enumerate(found.kernels)},
        resources=resources,
        traffic_of=traffic_of,
        graphs=[(is_backward, legend(each), drawing.draw(each)) for is_backward, each in graphs],
        box=(drawing.BOX_WIDTH, drawing.BOX_HEIGHT),
    )
