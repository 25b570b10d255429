"""Made-up nightly runs."""

import json
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path

from fastrnn_bench.results.write import format_timestamp, rows_text
from tests.bench.results.helpers import row

HOSTILE = "=<script>alert(1)</script> $\\x$ [red]|a,b"


def timed_row(model, ms, **changes):
    figures = {"median_ms": ms, "low_ms": ms, "high_ms": ms, "std_ms": 0.0, "rounds": 3, "peak_mem_mb": 100.0}
    return row(model, **(figures | changes))


def write_night(path, night, rows, **changes):
    timestamp = format_timestamp(datetime(2026, 1, 1, tzinfo=UTC) + timedelta(days=night))
    Path(path).mkdir(parents=True, exist_ok=True)
    rows = [replace(each, run_id=f"night{night}", timestamp=timestamp, **changes) for each in rows]
    Path(path, "results.csv").write_text(rows_text(rows), encoding="utf-8")
    return Path(path)


def describe(path, night, **more):
    """Gives that night a run.json."""
    options = {"device": "cpu", "case": [{"name": ""}]}
    description = {"run_id": f"night{night}", "timestamp": "", "commit": "", "options": options, "machine": {}}
    Path(path, "run.json").write_text(json.dumps(description | {"complete": True} | more))


def rivals(ms=1.0, **changes):
    """A steady baseline, and a model that takes that long."""
    return [timed_row("cudnn", 3.0), timed_row("triton", ms, **changes)]


def write_history(times, first=0, **changes):
    """The folders are named so that their order is not that of the nights."""
    for night, ms in enumerate(times, start=first):
        write_night(f"history/{night * 37 % 1000}", night, rivals(ms), **changes)
