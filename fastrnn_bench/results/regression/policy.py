"""A user's policy for each series: its thresholds, and whether it only warns. Patterns select the series."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import pandas as pd

from fastrnn_bench.errors import InputError, known
from fastrnn_bench.results.load import SERIES
from fastrnn_bench.results.threshold import parse_threshold
from fastrnn_bench.text import read_toml

PATTERN_COLUMNS = (*SERIES, "group", "case_name")
MAX_RULES = 1_000

_RULE_KEYS = ("match", "threshold", "memory_threshold", "warn_only")


class Pattern:
    """Conditions with commas between them, such as `jit*, launch=eager`. One without a column is about the model."""

    def __init__(self, text: str) -> None:
        self.text, self._conditions = text, []
        for condition in text.lower().split(","):
            column, _, glob = condition.partition("=") if "=" in condition else ("model", "", condition)
            column = known("column", column.strip().replace("-", "_"), PATTERN_COLUMNS)
            self._conditions.append((column, glob.strip()))

    def matches(self, rows: pd.DataFrame) -> pd.Series:
        matched = pd.Series(True, rows.index)
        for column, glob in self._conditions:
            literal_brackets = glob.replace("[", "[[]")
            values = [value for value in rows[column].unique() if fnmatchcase(str(value).lower(), literal_brackets)]
            matched &= rows[column].isin(values)
        return matched


Rule = tuple[Pattern, dict[str, Any]]  # with the settings that it changes


@dataclass(frozen=True)
class Policy:
    threshold: float
    rules: Sequence[Rule] = ()  # a later one overrides an earlier one
    memory_threshold: float | None = None  # with None, a series' threshold holds for its memory too

    def settings(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Each row's `threshold`, `memory_threshold` and `warn_only`."""
        settings = pd.DataFrame({"threshold": self.threshold, "warn_only": False}, rows.index)
        settings["memory_threshold"] = pd.Series(self.memory_threshold, rows.index, float)
        for pattern, changes in self.rules:
            matched = pattern.matches(rows)
            if not matched.any():
                warnings.warn(f"the rule for {pattern.text!r} matches no series", stacklevel=1)
            for name, value in changes.items():
                settings.loc[matched, name] = value
        return settings.fillna({"memory_threshold": settings["threshold"]})


def read_policy(threshold: float, rules: Path | None, memory_threshold: float | None = None) -> Policy:
    if rules is None:
        return Policy(threshold, (), memory_threshold)
    document = read_toml(rules)
    try:
        tables = document.pop("rule", None)
        if document or not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
            raise InputError("it must hold rules and nothing else, each in a table headed [[rule]]")
        if len(tables) > MAX_RULES:
            raise InputError(f"it has {len(tables):,} rules, and the limit is {MAX_RULES:,}")
        return Policy(threshold, [_parse_rule(table) for table in tables], memory_threshold)
    except InputError as error:
        raise InputError(f"{rules}: {error}") from None


def _parse_rule(table: dict[str, Any]) -> Rule:
    table = {known("key", key.lower().replace("-", "_"), _RULE_KEYS): value for key, value in table.items()}
    if not isinstance(pattern := table.pop("match", None), str):
        raise InputError('each rule needs a pattern, such as match = "jit*, launch=eager"')
    if not table:
        raise InputError(f"the rule for {pattern!r} sets neither threshold nor warn_only nor memory_threshold")
    if not isinstance(table.get("warn_only", False), bool):
        raise InputError(f"warn_only must be true or false, not {table['warn_only']!r}")
    thresholds = {name: parse_threshold(str(given)) for name, given in table.items() if name != "warn_only"}
    return Pattern(pattern), table | thresholds
