"""The part of a failing verdict that says where to look: the suspect commits, and the command that bisects them."""

import shlex
from collections.abc import Iterator
from typing import Any

import pandas as pd

from fastrnn_bench.report import wording
from fastrnn_bench.report.page import Block, Code, TextTable
from fastrnn_bench.repository import commits_between, short_hash
from fastrnn_bench.results.regression.causes import likely_causes, suspect_commits
from fastrnn_bench.results.regression.gate import Judgement
from fastrnn_bench.results.schema import SIZES

MAX_RANGES, MAX_COMMITS = 3, 20


def suspects(judgement: Judgement) -> Iterator[Block]:
    for cause, models in likely_causes(judgement).items():
        yield f"Suspect for {wording.names(models)}: {cause}."
    ranges = suspect_commits(judgement)
    for good, bad, failures in ranges[:MAX_RANGES]:
        title = f"Suspect for {wording.models(failures)}: the commits {short_hash(good)}..{short_hash(bad)}"
        if commits := commits_between(good, bad):
            cells = [[short_hash(commit.hash), commit.subject] for commit in commits[:MAX_COMMITS]]
            more = [["", f"and {len(commits) - MAX_COMMITS} older ones"]] * (len(commits) > MAX_COMMITS)
            yield TextTable(title, ["commit", "subject"], cells + more, numbers=range(0))
        else:
            yield f"{title}."
        worst = _worst(failures)
        options = judgement.history.descriptions.get(worst["run_id"], {}).get("options", {})
        yield "To find the one, run this on the same kind of device:"
        yield Code(shlex.join(["bench", "bisect", short_hash(good), short_hash(bad), *_flags(worst, options)]))
    if len(ranges) > MAX_RANGES:
        yield f"The other failures were last good at {len(ranges) - MAX_RANGES} other commits."


def _worst(failures: pd.DataFrame) -> pd.Series:
    """A broken row, or else the one that changed most. That one is the quickest to bisect."""
    time = (failures["new_ms"] / failures["old_ms"]).fillna(failures["time_ms"] / failures["level_ms"])
    change = time.mask(failures["verdict"] == "more memory", failures["memory_mb"] / failures["level_mb"])
    return failures.iloc[int(change.fillna(float("inf")).argmax())]


def _flags(row: pd.Series, options: dict[str, Any]) -> Iterator[str]:
    """The flags that measure that row as its run did. `options` are those of the run's run.json, if it has one."""
    case: dict[str, Any] = next((case for case in options.get("case", []) if case["name"] == row["case_name"]), {})
    variant = dict(setting.partition("=")[::2] for setting in row["variant"].split())
    yield from ["--bidirectional"] * int(row["bidirectional"])
    yield from ["--no-input-grad"] * (variant.pop("input_grad", "") == "false")
    values = [
        *(("plugin", path) for path in options.get("plugin", [])),
        ("models", row["model"]),
        *((name, row[name]) for name in (*SIZES, "precision", "launch", "phase")),
        *variant.items(),
        *((name, case[name]) for name in ("warmup", "nloops", "seed") if case.get(name)),
        *([("device", options["device"])] if "device" in options else []),
        ("threshold", f"{100 * row['threshold']:g}%"),
    ]
    if row["memory_threshold"] != row["threshold"]:
        values.append(("memory_threshold", f"{100 * row['memory_threshold']:g}%"))
    for name, value in values:
        yield from (f"--{name.replace('_', '-')}", str(value))
