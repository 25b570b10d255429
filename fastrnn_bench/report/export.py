"""Exports one run in the formats that other dashboards read."""

import json
import math
from collections.abc import Callable, Iterator
from typing import Any

import pandas as pd

from fastrnn_bench.report import labels, noise, wording
from fastrnn_bench.report.page import Block, TextTable, markdown
from fastrnn_bench.report.provenance import provenance


def github_action_benchmark(results: pd.DataFrame) -> str:
    """The format of that action's tool `customSmallerIsBetter`."""
    entries = []
    for name, row in _timed(results):
        about = [f"backend {row['backend']}", f"torch {row['torch_version']}", *wording.footnotes(row.to_frame().T)]
        entry = {"name": name, "unit": "ms", "value": row["median_ms"], "extra": "\n".join(about)}
        entries.append(entry | ({"range": f"± {(row['high_ms'] - row['low_ms']) / 2:.3g}"} if _has_range(row) else {}))
    return _json(entries)


def bencher_v0(results: pd.DataFrame) -> str:
    """Bencher Metric Format, version 0. A Bencher project takes one version, and a new project takes version 1."""
    return _json({name: _bencher_measures(row) for name, row in _timed(results)})


def bencher_v1(results: pd.DataFrame) -> str:
    """In version 1, a benchmark is a list with an entry for each set of parameters."""
    return _json({name: [{"parameters": {}, "measures": _bencher_measures(row)}] for name, row in _timed(results)})


def markdown_tables(results: pd.DataFrame) -> str:
    blocks: list[Block] = [f"{provenance(results)}. {noise.key(results)}"]
    for group in labels.split(noise.with_noise(results), labels.COMPARISON_GROUP):
        header = ["rank", "model", "backend", "phase", "launch", "ms", "spread", "speed-up", "peak MiB", "status"]
        ordered = (
            labels.fastest_first(group[(group["phase"] == phase) & (group["launch"] == launch)])
            for phase in reversed(labels.phases_in(group))
            for launch in reversed(labels.launches_in(group))
        )
        rows = [_cells(row) for part in ordered for _, row in part.iterrows()]
        blocks += [
            TextTable(wording.case_title(group.iloc[0]), header, rows, numbers=range(5, 9)),
            *wording.footnotes(group),
        ]
    return markdown(blocks)


EXPORTERS: dict[str, Callable[[pd.DataFrame], str]] = {
    "github-action-benchmark": github_action_benchmark,
    "bencher": bencher_v0,
    "bencher-v1": bencher_v1,
    "markdown": markdown_tables,
}


def _timed(results: pd.DataFrame) -> Iterator[tuple[str, pd.Series]]:
    """Dashboards identify a series by its name, so the name holds exactly the columns that identify a series."""
    for _, row in labels.rankable(results).iterrows():
        yield (
            "/".join([row["device_name"], labels.model_label(row), wording.case(row), row["launch"], row["phase"]]),
            row,
        )


def _bencher_measures(row: pd.Series) -> dict[str, dict[str, float]]:
    """Bencher's built-in measure `latency` is in nanoseconds."""
    bounds = {"lower_value": "low_ms", "upper_value": "high_ms"} if _has_range(row) else {}
    columns = {"value": "median_ms"} | bounds
    return {"latency": {key: round(row[column] * 1e6, 3) for key, column in columns.items()}}


def _has_range(row: pd.Series) -> bool:
    return bool(0 < row["low_ms"] < row["high_ms"] < math.inf)


def _cells(row: pd.Series) -> list[str]:
    figures = [
        labels.format_number(row["median_ms"]),
        row["spread"],
        labels.format_speedup(row["speedup"]),
        labels.format_number(row["peak_mem_mb"]),
    ]
    names = [labels.model_label(row), row["backend"], row["phase"], row["launch"]]
    return [row["rank"], *names, *figures, wording.status(row)]


def _json(document: Any) -> str:
    return json.dumps(document, indent=2, allow_nan=False) + "\n"
