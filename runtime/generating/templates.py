"""Render a chat template in Jinja's sandbox, with what `transformers` offers one. It may have come from anyone."""

from __future__ import annotations

import functools
import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from fuser.runtime.errors import UsageError


def rendered(template: str, messages: list[Any], special_tokens: Mapping[str, str]) -> str:
    """The conversation, followed by the opening of the model's turn."""
    try:
        variables = {"messages": messages, "add_generation_prompt": True, "tools": None, "documents": None}
        return _compiled(template).render({**special_tokens, **variables})
    except Exception as error:  # A template can raise anything.
        raise UsageError(f"the chat template failed: {' '.join(str(error).split()):.300}") from None


class _GenerationTag(Extension):
    """`{% generation %}` marks the model's own words, which matters only in training."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


@functools.lru_cache
def _compiled(template: str) -> jinja2.Template:
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals.update(raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form))
    return sandbox.from_string(template)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own would escape HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
