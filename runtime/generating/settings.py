"""Check the numbers and tokens among `generate`'s keywords. The export checks a model's own defaults the same way."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from fuser.runtime.archive.manifest import TokenRules
from fuser.runtime.errors import UsageError


def _wrong(name: str, given: object, expected: str) -> UsageError:
    return UsageError(f"{name!r} is {given!r:.60}; expected {expected}")


def whole_number(name: str, given: Any, least: int = 0) -> int:
    if isinstance(given, bool) or not isinstance(given, numbers.Integral) or int(given) < least:
        raise _wrong(name, given, f"a whole number, at least {least}")
    return int(given)


def real_number(name: str, given: Any, is_valid: Callable[[float], bool], expected: str) -> float:
    is_a_number = isinstance(given, numbers.Real) and not isinstance(given, bool)
    if not (is_a_number and -math.inf < given < math.inf and is_valid(given)):
        raise _wrong(name, given, expected)
    return float(given)


def _token(name: str, given: Any, vocabulary: int) -> int:
    if isinstance(given, bool) or not isinstance(given, numbers.Integral) or not 0 <= int(given) < vocabulary:
        raise _wrong(name, given, f"a token from 0 to {vocabulary - 1}")
    return int(given)


def _items(given: Any) -> list[Any]:
    given = given.tolist() if hasattr(given, "tolist") else given
    return list(given) if isinstance(given, list | tuple | set | range) else [given]


def _tokens(name: str, given: Any, vocabulary: int) -> tuple[int, ...]:
    return tuple(_token(name, each, vocabulary) for each in _items(given))


def _phrases(name: str, given: Any, vocabulary: int) -> tuple[tuple[int, ...], ...]:
    if not all(isinstance(each, list | tuple) and each for each in _items(given)):
        raise _wrong(name, given, "a list of lists of tokens")
    return tuple(_tokens(name, each, vocabulary) for each in _items(given))


def _count(name: str, given: Any, vocabulary: int) -> int:
    return whole_number(name, given)


def _factor(name: str, given: Any, vocabulary: int) -> float:
    return real_number(name, given, lambda factor: factor > 0, "a number above 0")


RULES: dict[str, Callable[[str, Any, int], Any]] = {
    "eos_token_id": _tokens,
    "pad_token_id": _token,
    "decoder_start_token_id": _token,
    "forced_bos_token_id": _token,
    "forced_eos_token_id": _tokens,
    "suppress_tokens": _tokens,
    "begin_suppress_tokens": _tokens,
    "bad_words_ids": _phrases,
    "min_length": _count,
    "min_new_tokens": _count,
    "no_repeat_ngram_size": _count,
    "repetition_penalty": _factor,
}


def changed(rules: TokenRules, given: Mapping[str, Any], vocabulary: int) -> TokenRules:
    """None switches a rule off."""
    checked = {
        name: getattr(TokenRules, name) if value is None else RULES[name](name, value, vocabulary)
        for name, value in given.items()
    }
    return replace(rules, **checked)
