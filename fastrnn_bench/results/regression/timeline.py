"""Judges every row of many runs against the earlier rows of its series. The gate and the report share this."""

import math

import pandas as pd

from fastrnn_bench.results.load import SERIES, valid_times
from fastrnn_bench.results.regression.history import History
from fastrnn_bench.results.regression.levels import expectations
from fastrnn_bench.results.schema import FAULTS, ROW_TYPES

SUSPECT = ("slower", "more memory")  # what another measurement can clear
FAILING = (*SUSPECT, "broken", "vanished")
MEMORY_SLACK_MB = 1.0  # growth below this is the allocator's rounding


def timeline(history: History, threshold: float) -> pd.DataFrame:
    """The rows in order of series and time, with a `verdict` each, and the figures that it rests on.

    An `era` is a stretch of one series that no accepted change interrupts.
    """
    rows = _in_order(history)
    restarts = rows["reason"] != ""
    rows["era"] = (restarts | (rows["series"].diff() != 0)).cumsum()
    rows["time_ms"] = valid_times(rows)

    timed = rows[["era", "time_ms", "low_ms", "peak_mem_mb"]][rows["time_ms"].notna()]
    time = expectations(timed["time_ms"], timed["era"], threshold, least=timed["low_ms"])
    sized = timed[timed["peak_mem_mb"].between(0, math.inf, "left")]
    memory = expectations(sized["peak_mem_mb"].clip(lower=0.001), sized["era"], threshold)
    rows = rows.assign(
        recent_ms=time["recent"],
        level_ms=time["level"],
        limit_ms=time["limit"],
        noise=time["noise"],
        level_mb=memory["level"],
        limit_mb=memory["limit"].clip(lower=memory["level"] + MEMORY_SLACK_MB),
        was_timed=rows["time_ms"].notna().groupby(rows["era"]).cummax(),
    )
    return rows.assign(verdict=_verdicts(rows, restarts))


def with_confirmations(rows: pd.DataFrame, repeats: pd.DataFrame) -> pd.DataFrame:
    """Clears each suspect that one of its repeats finds within its limits. A repeat that fails clears nothing.

    The repeats carry the `run_id` of the run that they confirm.
    """
    suspects = rows[rows["verdict"].isin(SUSPECT)]
    limits = suspects[["run_id", *SERIES, "limit_ms", "limit_mb"]].reset_index(names="row")
    repeats = repeats.assign(time_ms=valid_times(repeats)).merge(limits, on=["run_id", *SERIES]).set_index("row")
    slower, larger = (
        first & (again | repeats["time_ms"].isna()).groupby("row").all().reindex(suspects.index, fill_value=True)
        for first, again in zip(_exceeds_limits(suspects), _exceeds_limits(repeats), strict=True)
    )
    verdicts = pd.Series("cleared", suspects.index).mask(larger, "more memory").mask(slower, "slower")
    return rows.assign(verdict=verdicts.reindex(rows.index).fillna(rows["verdict"]))


def _in_order(history: History) -> pd.DataFrame:
    """One row for each run and series, also where a run was copied twice, or is known only from an acceptance."""
    rows = pd.concat([history.results.assign(reason=""), history.accepted], ignore_index=True)
    rows["series"] = rows.groupby(SERIES, sort=False).ngroup()
    reasons = rows[rows["reason"] != ""].groupby(["series", "run_id"])["reason"].last()
    rows = rows.drop(columns="reason").drop_duplicates(["series", "run_id"]).join(reasons, on=["series", "run_id"])
    blanks = dict.fromkeys(["reason", *(name for name, kind in ROW_TYPES.items() if kind is str)], "")
    return rows.fillna(blanks).sort_values(["series", "timestamp"], kind="stable", ignore_index=True)


def _verdicts(rows: pd.DataFrame, restarts: pd.Series) -> pd.Series:
    slower, larger = _exceeds_limits(rows)
    untimed = rows["time_ms"].isna()
    accepted = rows["status"].where(restarts).groupby(rows["era"]).transform("first")
    excused = (rows["status"] == accepted).fillna(False) & (rows["status"] != "ok")  # only the very fault accepted
    faulty = rows["status"].isin([*FAULTS, "ok"])  # an ok row has to have a time
    return pd.Series("same", rows.index).case_when(
        [
            (restarts, "accepted"),
            (untimed & (rows["was_timed"] | (faulty & ~excused)), "broken"),
            (untimed, "unmeasured"),
            (rows["level_ms"].isna(), "new"),
            (slower, "slower"),
            (larger, "more memory"),
            (rows["recent_ms"] / rows["time_ms"] > rows["limit_ms"] / rows["level_ms"], "faster"),
        ]
    )


def _exceeds_limits(rows: pd.DataFrame) -> tuple[pd.Series, pd.Series]:
    """Which rows are too slow, and which take too much memory. One that sits on its limit, but for rounding, is not."""
    time, memory = rows["time_ms"] / rows["limit_ms"], rows["peak_mem_mb"] / rows["limit_mb"]
    return time > 1 + 1e-9, memory > 1 + 1e-9
