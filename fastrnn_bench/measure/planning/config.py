"""Reads config files, and the presets that come with the package. Both are TOML."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from fastrnn_bench.errors import InputError, unknown
from fastrnn_bench.measure.planning.option_types import ListOf
from fastrnn_bench.measure.planning.options import OPTION_TYPES, WHOLE_RUN_OPTIONS, Options, parse_options
from fastrnn_bench.text import read_toml

_THOUSANDS = re.compile(r"(?<![\d,])[1-9]\d{0,2}(?:,\d{3})+(?!,?\d)")


@dataclass(frozen=True)
class Config:
    options: Options = field(default_factory=Options)  # from the top of the file
    cases: dict[str, Options] = field(default_factory=dict)  # each [[case]] table by name; it overrides `options`


def combined_options(config: Config | None, flags: Options) -> Options:
    """The options outside any [[case]] table: those of the config, overridden by the flags."""
    return config.options | flags if config else flags


def presets() -> dict[str, Path]:
    package = Path(__file__).parents[2]
    folder = package / "presets"  # a wheel holds them here, and a checkout in configs/
    if not folder.is_dir():
        folder = package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.toml"))}


def preset_summary(path: Path) -> str:
    """A preset's first line, which is a comment that says what the preset is for."""
    return path.read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")


def load_config(name_or_file: str) -> Config:
    path = presets().get(name_or_file, Path(name_or_file))
    if not path.exists() and not path.suffix and len(path.parts) == 1:
        raise unknown("preset", name_or_file, presets())
    document = read_toml(path)
    try:
        config = parse_config(document)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    if not config.options.explicit and not config.cases:
        raise InputError(f"{path} sets no options")
    plugins = tuple(str(path.parent / plugin) for plugin in config.options.plugin)
    return replace(config, options=replace(config.options, plugin=plugins))


def parse_config(document: dict[str, Any]) -> Config:
    top = dict(document)
    tables = top.pop("case", [])
    if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
        raise InputError("each case must be a table of its own, headed [[case]]")
    cases: dict[str, Options] = {}
    for table in map(dict, tables):
        name = table.pop("name", None)
        if not isinstance(name, str) or (not name and len(tables) > 1):
            raise InputError("each [[case]] needs a name")
        if name in cases:
            raise InputError(f"two cases are named {name!r}")
        cases[name] = _parse_table(table)
        if misplaced := [option for option in WHOLE_RUN_OPTIONS if option in cases[name].explicit]:
            raise InputError(f"{misplaced[0]} holds for the whole run: move it from the case {name!r} to the top")
    return Config(_parse_table(top), cases)


def _parse_table(table: dict[str, Any]) -> Options:
    options = parse_options(table)
    for name, value in table.items():
        option_type = OPTION_TYPES[name.lower().replace("-", "_")]
        if isinstance(value, str) and isinstance(option_type, ListOf) and option_type.holds_integers:
            _refuse_thousands(name, value)
    return options


def _refuse_thousands(name: str, text: str) -> None:
    """TOML has brackets for lists, so "8,192" may be one size. Powers of two, as in "256,512", leave no doubt."""
    for number in _THOUSANDS.findall(text):
        items = number.split(",")
        if any(int(item).bit_count() != 1 for item in items):
            raise InputError(
                f"{name} has {number}, which may be one size or {len(items)}. "
                f"Write {''.join(items)} or [{', '.join(items)}], without quotes."
            )
