"""The options of a run. Flags, TOML files and run.json all go through the same checks here."""

import math
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from fastrnn_bench.errors import InputError, unknown
from fastrnn_bench.results.schema import LAUNCHES, PHASES, PRECISIONS, SIZES

Options = dict[str, Any]
Parser = Callable[[str, Any], Any]  # (the option's name, its value as given) -> its value as used

# `precision` and `launch` are missing because their defaults depend on the device.
DEFAULTS: Options = {
    "group": ["lstm"],
    "models": None,
    "exclude": None,
    "seq_len": [100],
    "batch": [64],
    "input_size": [512],
    "hidden_size": [512],
    "layers": [1],
    "bidirectional": False,
    "input_grad": True,
    "fuser": "default",
    "executor": "default",
    "phase": [phase for phase in PHASES if phase != "step"],
    "rounds": 3,
    "warmup": None,
    "nloops": None,
    "seed": 0,
    "timeout": 300.0,
}
WHOLE_RUN = ("device", "plugin", "out")  # these cannot differ between cases

FUSERS = ("te", "old", "none", "default")
EXECUTORS = ("profiling", "simple", "legacy", "default")
POINTWISE = ("cuda_pointwise_loop_level", "cuda_pointwise_block_count", "cuda_pointwise_block_size")
JIT_OPTIONS = ("fuser", "executor", *POINTWISE)  # in the order in which they are applied
LONGEST_TIMEOUT_S = 86_400


def parse_options(given: Mapping[str, Any], name_of: Callable[[str], str] = str) -> Options:
    """The options that were given, checked and in their usual form. `name_of` is how an error names an option."""
    options = {}
    for spelling, value in given.items():
        key = spelling.lower().replace("-", "_")
        if key not in _PARSERS:
            raise unknown("option", spelling, _PARSERS)
        if key in options:
            raise InputError(f"{key} is given twice")
        if value is not None:
            options[key] = _PARSERS[key](name_of(key), value)
    return options


def overlay(*layers: Options) -> Options:
    """Later layers win. One that chooses groups or models replaces the whole choice of those before it."""
    merged: Options = {}
    for layer in layers:
        if "group" in layer or "models" in layer:
            merged |= {"group": None, "models": None}
        merged |= layer
    return merged


def interpreting() -> bool:
    """Whether the environment asks for Triton's interpreter, in any of the words that Triton takes for yes."""
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def _whole_number(least: int, most: int) -> Parser:
    def parse(name: str, value: Any) -> int:
        if not re.fullmatch(r"[+-]?\d{1,30}", str(value).strip()) or not least <= int(value) <= most:
            raise InputError(f"{name} must be a whole number from {least} to {most:,}, not {value!r}")
        return int(value)

    return parse


def _seconds(name: str, value: Any) -> float:
    try:
        seconds = float(str(value))
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= LONGEST_TIMEOUT_S:
        raise InputError(f"{name} must be a number of seconds above 0 and up to {LONGEST_TIMEOUT_S:,}, not {value!r}")
    return seconds


def _boolean(name: str, value: Any) -> bool:
    if str(value).lower() not in ("true", "false"):
        raise InputError(f"{name} must be true or false, not {value!r}")
    return str(value).lower() == "true"


def _text(name: str, value: Any) -> str:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if not isinstance(value, str) or not value.strip():
        raise InputError(f"{name} must be text that is not empty, not {value!r}")
    return value.strip()


def _device(name: str, value: Any) -> str:
    device = _text(name, value).lower()
    if not re.fullmatch(r"cpu|cuda(:(0|[1-9]\d?))?", device):
        raise InputError(f"{name} must be cpu, cuda or cuda:N, not {value!r}")
    return device


def _choice(choices: Sequence[str]) -> Parser:
    def parse(name: str, value: Any) -> str:
        word = _text(name, value).lower()
        if word not in choices:
            raise unknown(name, word, choices)
        return word

    return parse


def _list_of(parse_item: Parser, commas: bool = True) -> Parser:
    def parse(name: str, value: Any) -> list[Any]:
        if commas and isinstance(value, str):
            value = [item for item in value.split(",") if item.strip()]
        items = list(value) if isinstance(value, Iterable) and not isinstance(value, str | Mapping) else [value]
        if not items:
            raise InputError(f"{name} is empty")
        return list(dict.fromkeys(parse_item(name, item) for item in items))

    return parse


_PARSERS: dict[str, Parser] = {
    "group": _list_of(_text),
    "models": _list_of(_text),
    "exclude": _list_of(_text),
    **dict.fromkeys(SIZES, _list_of(_whole_number(1, 2**24))),
    "layers": _list_of(_whole_number(1, 1000)),
    "bidirectional": _boolean,
    "input_grad": _boolean,
    "fuser": _choice(FUSERS),
    "executor": _choice(EXECUTORS),
    **dict.fromkeys(POINTWISE, _whole_number(1, 2**31 - 1)),
    "cuda_pointwise_loop_level": _whole_number(2, 3),  # the only nestings that the code generator has
    "precision": _list_of(_choice(PRECISIONS)),
    "launch": _list_of(_choice(LAUNCHES)),
    "phase": _list_of(_choice(PHASES)),
    "rounds": _whole_number(1, 100),
    "warmup": _whole_number(0, 100_000),
    "nloops": _whole_number(1, 100_000),
    "seed": _whole_number(0, 2**63 - 1),
    "timeout": _seconds,
    "device": _device,
    "plugin": _list_of(_text, commas=False),
    "out": _text,
}
