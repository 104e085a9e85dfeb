"""Options. They are read once, from keywords and then from `FUSER_*` variables, and never change afterwards."""

from __future__ import annotations

import difflib
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

from fuser.runtime.errors import UsageError
from fuser.runtime.program.records import Settings

DEVICES = ("cpu", "cuda")  # those that kernels run on
GPUS = ("sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120")  # each has a row in targets/triton/chips.py
TARGETS = ("auto", "triton", "interpreter", "cpu", *GPUS)
CHOICES = {
    "order": ("dependency", "trace"),
    "check_values": ("off", "nan", "finite"),
    "products": ("auto", "generated", "library"),
}
MODES: dict[str, dict[str, bool]] = {  # `torch.compile`'s, and the options that each switches on
    "default": {},
    "lite": {},
    "reduce-overhead": {"cuda_graphs": True},
    "max-autotune": {"autotune": True, "cuda_graphs": True},
    "max-autotune-no-cudagraphs": {"autotune": True},
}


def unknown(what: str, given: object, valid: Iterable[str]) -> UsageError:
    """An error that suggests the nearest valid choice."""
    valid = list(valid)
    (nearest,) = difflib.get_close_matches(str(given).lower(), valid, n=1, cutoff=0)
    return UsageError(f"unknown {what} {given!r}; did you mean {nearest!r}? The choices are: {', '.join(valid)}")


def target_named(given: object, valid: Iterable[str] = TARGETS) -> str:
    name = str(given).strip().lower()
    if gpu := re.fullmatch(r"(?:sm[_-]?)?(\d+)\.?(\d)", name):
        name = f"sm_{gpu[1]}{gpu[2]}"
    if name not in valid:
        raise unknown("target", given, valid)
    return name


def export_targets(given: object) -> list[str]:
    """The targets in a list or in a string with commas, without repeats and in a fixed order."""
    valid = ("cpu", *GPUS)
    items = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    names = {target_named(word, valid) for item in items for word in re.findall(r"[^,;\s]+", str(item))}
    if not names:
        raise UsageError(f"no target was named. The choices are: {', '.join(valid)}")
    return [name for name in valid if name in names]


def choice_named(name: str, given: object) -> str:
    if (word := str(given).strip().lower()) not in CHOICES[name]:
        raise unknown(name, given, CHOICES[name])
    return word


def _workers(given: object) -> int:
    if isinstance(given, bool) or not str(given).strip().isdecimal() or int(str(given)) < 1:
        raise UsageError(f"the option 'workers' is {given!r}; expected a whole number, at least 1")
    return int(str(given))


def _folder(given: object) -> str:
    if not isinstance(given, str | os.PathLike | None):
        raise UsageError(f"the option 'dump' is {given!r}; expected a folder's path")
    return os.fspath(given or "")


def _switch(name: str, given: object) -> bool:
    words = {"1": True, "true": True, "yes": True, "on": True, "0": False, "false": False, "no": False, "off": False}
    if (word := str(given).strip().lower()) not in words:
        raise UsageError(f"the option {name!r} is {given!r}; expected true or false")
    return words[word]


@dataclass(frozen=True)
class Options:
    target: str = "auto"
    workers: int = min(os.cpu_count() or 1, 16)
    precompile: bool = False  # build every variant now, not each when it is first needed
    autotune: bool = False  # time a few schedules when a variant is first launched on a GPU
    eager_random: bool = False  # draw eager's own random numbers, with unfused ops
    eager_rounding: bool = False  # round a half-precision result after every op
    products: str = "auto"  # whether matrix products are our kernels or a library's
    freeze: bool = False  # take the weights of a graph with no gradients for constants
    order: str = "dependency"
    cuda_graphs: bool = False
    log: bool = False
    check_values: str = "off"
    dump: str = ""  # a folder for the IR after each pass
    standalone: bool = False  # generate even the ops that PyTorch runs faster. Only `export` sets it.

    @property
    def settings(self) -> Settings:
        """The options that the executor reads."""
        return Settings(**{each.name: getattr(self, each.name) for each in fields(Settings)})

    def becomes_c(self, device_type: str) -> bool:
        """Whether a kernel on such a device is known to be C, and not Triton."""
        return device_type == "cpu" and self.target in ("auto", "cpu")

    @staticmethod
    def read(given: Mapping[str, Any] | None = None, mode: str | None = None) -> Options:
        if mode is not None and mode not in MODES:
            raise unknown("mode", mode, MODES)
        names = [field.name for field in fields(Options) if field.name != "standalone"]
        for name in given or ():
            if name in ("options", "backend", "disable"):
                raise UsageError(f"{name!r} is a keyword of torch.compile; fuser takes these: {', '.join(names)}")
            if name not in names:
                raise unknown("option", name, names)
        found = {name: text for name in names if (text := os.environ.get(f"FUSER_{name.upper()}", "").strip())}
        parsers: dict[str, Any] = {"target": target_named, "workers": _workers, "dump": _folder}
        parsers |= {each.name: partial(_switch, each.name) for each in fields(Options) if each.type == "bool"}
        parsers |= {name: partial(choice_named, name) for name in CHOICES}
        chosen = {**found, **MODES[mode or "default"], **(given or {})}
        return Options(**{name: parsers[name](value) for name, value in chosen.items()})
