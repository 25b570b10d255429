"""Compares two runs, row by row."""

import pandas as pd

from fastrnn_bench.errors import InputError
from fastrnn_bench.results.load import Sources, load_run, valid_memory, valid_times
from fastrnn_bench.results.schema import KEY
from fastrnn_bench.results.spread import ONE_ROUND_SPREAD, time_ranges
from fastrnn_bench.results.threshold import memory_changes


def compare(
    old: Sources | pd.DataFrame,
    new: Sources | pd.DataFrame,
    *,
    threshold: float = 0.05,
    memory_threshold: float | None = None,
    across_devices: bool = False,
) -> pd.DataFrame:
    """A row for each measurement in either run, with `old_ms`, `new_ms`, their `ratio` (new over old) and a `verdict`.

    Each run is a frame, or whatever `load_results` takes. The verdict is `faster`, `slower`, `same` or `noisy`; where
    a run has no time for the row, it is `unmeasured`, and `old_status` and `new_status` say why.

    Peak memory has `old_mb`, `new_mb`, `memory_ratio` and a `memory_verdict`: `more memory`, `less memory`, `same` or
    `unmeasured`. Without a `memory_threshold`, `threshold` holds for it too.
    """
    memory_threshold = threshold if memory_threshold is None else memory_threshold
    for name, value in ("threshold", threshold), ("memory_threshold", memory_threshold):
        if not 0 <= value < 1:
            raise InputError(f"{name} must be a fraction such as 0.05, not {value!r}")
    runs = {"old": load_run(old, "old"), "new": load_run(new, "new")}
    before, after = (", ".join(sorted(run["device_name"].unique())) for run in runs.values())
    if before != after and not across_devices:
        raise InputError(
            f"the old run is from {before} and the new one from {after}. "
            "To compare them anyway, pass --across-devices (in Python, across_devices=True)."
        )

    old_rows, new_rows = (_figures(run) for run in runs.values())
    if old_rows.index.intersection(new_rows.index).empty:
        raise InputError("the runs have no model, case, launch mode and phase in common")
    index = new_rows.index.union(old_rows.index, sort=False)
    old_rows, new_rows = old_rows.reindex(index), new_rows.reindex(index)
    ratio = new_rows["ms"] / old_rows["ms"]
    slower, faster = ratio > 1 + threshold, ratio < 1 / (1 + threshold)
    widest = max(threshold, ONE_ROUND_SPREAD)
    steady = (old_rows["spread"] <= widest) & (new_rows["spread"] <= widest)
    verdict = pd.Series("noisy", index).case_when(
        [
            (ratio.isna(), "unmeasured"),
            (slower & (new_rows["low"] > old_rows["high"]), "slower"),
            (faster & (new_rows["high"] < old_rows["low"]), "faster"),
            (~slower & ~faster & steady, "same"),
        ]
    )
    columns = {
        "old_ms": old_rows["ms"],
        "new_ms": new_rows["ms"],
        "ratio": ratio,
        "verdict": verdict.astype(str),
        "old_status": old_rows["status"].fillna("absent"),
        "new_status": new_rows["status"].fillna("absent"),
        **{name: new_rows[name].fillna(old_rows[name]) for name in ("group", "caveat")},
        **_memory(old_rows["mb"], new_rows["mb"], memory_threshold),
    }
    return pd.DataFrame(columns).reset_index()


def _memory(old_mb: pd.Series, new_mb: pd.Series, threshold: float) -> dict[str, pd.Series]:
    more, less = memory_changes(old_mb, new_mb, threshold)
    verdict = pd.Series("same", old_mb.index).case_when(
        [(old_mb.isna() | new_mb.isna(), "unmeasured"), (more, "more memory"), (less, "less memory")]
    )
    return {"old_mb": old_mb, "new_mb": new_mb, "memory_ratio": new_mb / old_mb, "memory_verdict": verdict.astype(str)}


def _figures(run: pd.DataFrame) -> pd.DataFrame:
    rows = run.set_index(list(KEY))
    return rows[["status", "group", "caveat"]].assign(ms=valid_times(rows), mb=valid_memory(rows), **time_ranges(rows))
