"""Judges every row of many runs against the earlier rows of its series. The gate and the report share this."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from fastrnn_bench.results.load import SERIES, valid_memory, valid_times
from fastrnn_bench.results.regression.history import History
from fastrnn_bench.results.regression.policy import Policy
from fastrnn_bench.results.regression.tracker import Tracker
from fastrnn_bench.results.regression.verdicts import (
    Evidence,
    Expected,
    Measured,
    confirmed_verdicts,
    first_verdicts,
    separate_verdicts,
)
from fastrnn_bench.results.schema import ROW_TYPES, UNDECIDED

Arrays = TypeVar("Arrays")

_MEASUREMENT = ["run_id", *SERIES]  # identifies a row among many runs
_COMPARED = ["good_commit", "old_ms", "new_ms", "old_mb", "new_mb", "time_decision", "memory_decision"]


def timeline(history: History, policy: Policy) -> pd.DataFrame:
    """The rows in order of time, with the fields of `Measured`, `Expected` and `Evidence` as further columns.

    `first_verdict` is from the earlier nights alone, and `verdict` also takes in what --confirm measured.
    """
    rows = _in_order(history)
    rows = rows.assign(
        row=rows.index,
        time_ms=valid_times(rows),
        memory_mb=valid_memory(rows),
        accepted=rows["reason"] != "",
    ).join(policy.settings(_described(rows)), on="series")
    rows = with_evidence(rows, history.repeats, history.comparisons)

    columns = {field.name: rows[field.name].to_numpy() for kind in (Measured, Evidence) for field in fields(kind)}
    trackers = {device: Tracker(rows["series"].max() + 1) for device in rows["device_name"].unique()}
    firsts, nights = rows.drop_duplicates("night"), []
    for (start, first), end in zip(firsts.iterrows(), [*firsts.index[1:], len(rows)], strict=True):
        tracker, software = trackers[first["device_name"]], history.software(first)
        night = {name: values[start:end] for name, values in columns.items()}  # type: ignore[misc]
        measured = arrays(Measured, night)
        expected = tracker.expect(measured, software)
        first_verdict = first_verdicts(measured, expected)
        verdict = confirmed_verdicts(first_verdict, measured, expected, arrays(Evidence, night))
        tracker.learn(measured, expected, verdict, software)
        nights.append(vars(expected) | {"first_verdict": first_verdict, "verdict": verdict})
    return rows.assign(**{name: np.concatenate([night[name] for night in nights]) for name in nights[0]})


def with_evidence(rows: pd.DataFrame, repeats: pd.DataFrame, comparisons: pd.DataFrame) -> pd.DataFrame:
    """Adds what --confirm measured for the rows. A repeat without a time counts for nothing."""
    timed = repeats[valid_times(repeats).notna()].groupby(_MEASUREMENT)
    best = timed.agg(repeat_ms=("median_ms", "min"), repeat_mb=("peak_mem_mb", "min"))
    compared = comparisons.drop_duplicates(_MEASUREMENT).set_index(_MEASUREMENT)[_COMPARED]
    rows = rows.drop(columns=[*best, *compared], errors="ignore")
    rows = rows.join(best, on=_MEASUREMENT).join(compared, on=_MEASUREMENT)
    return rows.fillna({"good_commit": "", "time_decision": UNDECIDED, "memory_decision": UNDECIDED})


def with_separate_verdicts(rows: pd.DataFrame) -> pd.DataFrame:
    """Adds `time_verdict` and `memory_verdict` to rows of a timeline."""
    figures = arrays(Measured, rows), arrays(Expected, rows), arrays(Evidence, rows)
    time, memory = separate_verdicts(rows["verdict"].to_numpy(), *figures)
    return rows.assign(time_verdict=time, memory_verdict=memory)


def arrays(kind: type[Arrays], columns: Mapping[str, Any] | pd.DataFrame) -> Arrays:
    """A `Measured`, an `Expected` or an `Evidence`, from the columns that have its fields' names."""
    return kind(**{field.name: np.asarray(columns[field.name]) for field in fields(kind)})  # type: ignore[arg-type]


def _in_order(history: History) -> pd.DataFrame:
    """One row for each run and series, also where a run was copied twice, or is known only from an acceptance.

    `series` numbers the series, and `night` the runs on each device. Of two runs at one time, the first named is later.
    """
    rows = pd.concat([history.results.assign(reason=""), history.accepted], ignore_index=True)
    rows["series"] = rows.groupby(SERIES, sort=False).ngroup()
    rows["night"] = -rows.groupby(["run_id", "device_name"], sort=False).ngroup()
    rows["start"] = rows.groupby("night")["timestamp"].transform("min")
    reasons = rows[rows["reason"] != ""].groupby(["series", "night"])["reason"].last()
    rows = rows.drop(columns="reason").drop_duplicates(["series", "night"]).join(reasons, on=["series", "night"])
    blanks = dict.fromkeys(["reason", *(name for name, kind in ROW_TYPES.items() if kind is str)], "")
    return rows.fillna(blanks).sort_values(["start", "night"], kind="stable", ignore_index=True)


def _described(rows: pd.DataFrame) -> pd.DataFrame:
    """The latest row of each series. One that is known only from an acceptance has no group, and is the last choice."""
    preferred_last = rows.iloc[np.argsort(rows["group"] != "", kind="stable")]
    return preferred_last.drop_duplicates("series", keep="last").set_index("series")
