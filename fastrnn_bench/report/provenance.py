"""Says which runs some figures come from, and what differs between two runs."""

from collections.abc import Iterator, Sequence
from pathlib import PurePath
from typing import Any

import pandas as pd

from fastrnn_bench.report import wording
from fastrnn_bench.repository import short_hash
from fastrnn_bench.results.folder import MACHINE_COLUMNS
from fastrnn_bench.results.schema import KEY

Description = dict[str, Any]  # a run.json, or empty if the run has none

_MAX_RUNS = 3


def provenance(rows: pd.DataFrame) -> str:
    """Such as "Run 20260101-020304-abcdef, 3 rounds, torch 2.11.0, Triton 3.6.0"."""
    runs = list(rows["run_id"].unique())
    named = f"Run{'s' * (len(runs) > 1)} {', '.join(runs)}"
    parts = [named if len(runs) <= _MAX_RUNS else f"{len(runs)} runs, {runs[0]} to {runs[-1]}"]
    if rounds := _rounds(rows):
        parts.append(f"{rounds} round{'s' * (rounds != '1')}")
    for name, column in ("torch", "torch_version"), ("Triton", "triton_version"):
        if versions := " and ".join(filter(None, rows[column].unique())):
            parts.append(f"{name} {versions}")
    return ", ".join(parts)


def plugins(description: Description) -> str:
    """Their file names alone, since a plugin may move."""
    return ", ".join(sorted(PurePath(path).name for path in description["options"].get("plugin", [])))


def differences(runs: Sequence[pd.DataFrame], descriptions: Sequence[Description]) -> Iterator[list[str]]:
    """The name, the old value and the new value of everything that both of two runs record, and that differs."""
    old, new = map(_facts, runs, descriptions)
    for name, value in old.items():
        if new.get(name, value) != value:
            yield [name, value or "none", new[name] or "none"]
    before, after = (run.loc[run["backend"] != "", [*KEY, "backend"]] for run in runs)
    both = before.merge(after, on=list(KEY))
    for backends, rows in both[both["backend_x"] != both["backend_y"]].groupby(["backend_x", "backend_y"]):
        yield [f"backend of {wording.models(rows)}, in {len(rows)} of the rows", *map(str, backends)]


def _facts(run: pd.DataFrame, description: Description) -> dict[str, str]:
    facts = description.get("machine", {}) | {name: ", ".join(run[name].unique()) for name in MACHINE_COLUMNS}
    facts |= {"commit": short_hash(run["commit"].iloc[0]), "rounds": _rounds(run)}
    if description:
        facts["plugins"] = plugins(description)
        for name in ("seed", "warmup", "nloops"):
            values = {str(case.get(name, "default")) for case in description["options"].get("case", [])}
            facts[name] = ", ".join(sorted(values))
    if (uncommitted := description.get("uncommitted_changes")) is not None:
        facts["uncommitted changes"] = "yes" if uncommitted else "no"
    return {name.replace("_", " "): "" if value is None else str(value) for name, value in facts.items()}


def _rounds(rows: pd.DataFrame) -> str:
    counts = rows["rounds"].dropna()
    return " to ".join(dict.fromkeys(map(str, (counts.min(), counts.max())))) if len(counts) else ""
