"""Turns a night's measurements and their limits into a verdict for each series.

To add a check, add its condition to `first_verdicts`, and its verdict to FAILING if it should fail the job. If it needs
a figure from earlier nights, add that to `Expected`, and compute it in `tracker`. Every array has one entry for each
series.
"""

from dataclasses import dataclass

import numpy as np

from fastrnn_bench.results.regression.noise import Floats
from fastrnn_bench.results.schema import FAULTS, UNDECIDED, WORSE
from fastrnn_bench.results.threshold import memory_changes

SUSPECT = ("slower", "more memory")  # the verdicts that measuring again can clear
FAILING = (*SUSPECT, "broken", "vanished")


@dataclass(frozen=True)
class Measured:
    """One night's rows."""

    series: np.ndarray  # each series' number
    row: np.ndarray  # a number by which later nights refer to this row
    model: np.ndarray
    status: np.ndarray
    time_ms: Floats  # NaN unless the row is ok and has a valid time
    low_ms: Floats  # the fastest round
    memory_mb: Floats  # NaN unless the row has a valid time and a valid peak
    accepted: np.ndarray  # whether a change was accepted at this row
    threshold: Floats
    memory_threshold: Floats


@dataclass(frozen=True)
class Expected:
    """What the earlier nights say about those rows. A series that has no earlier night has NaN levels and limits."""

    level_ms: Floats
    limit_ms: Floats
    recent_ms: Floats  # the median of the last few nights that passed
    level_mb: Floats
    limit_mb: Floats
    shift: Floats  # the relative slowdown that nearly all series share tonight
    allowance: Floats  # how much of that shift is put down to the machine, and is included in the limit
    borderline: np.ndarray  # worth comparing with the last good commit, even if it is within its limit
    accepted_status: np.ndarray
    good_row: np.ndarray  # the last row at which the series was at its level, or -1
    timed_row: np.ndarray  # the last row that had a time, or -1


@dataclass(frozen=True)
class Evidence:
    """What --confirm found out about those rows."""

    repeat_ms: Floats  # the fastest repeat, or NaN
    repeat_mb: Floats
    time_decision: np.ndarray  # of the comparison with the last good commit; see `paired`
    memory_decision: np.ndarray


def first_verdicts(measured: Measured, expected: Expected) -> np.ndarray:
    """The verdicts from the history alone. The first rule that applies decides."""
    untimed = np.isnan(measured.time_ms)
    faulty = np.isin(measured.status, [*FAULTS, "ok"])  # an ok row without a time is a fault too
    fault_accepted = (measured.status == expected.accepted_status) & (measured.status != "ok")
    checks = [
        (measured.accepted, "accepted"),
        (untimed & ((expected.timed_row >= 0) | (faulty & ~fault_accepted)), "broken"),
        (untimed, "unmeasured"),
        (np.isnan(measured.memory_mb) & ~np.isnan(expected.level_mb), "broken"),
        (np.isnan(expected.level_ms), "new"),
        (_exceeds(measured.time_ms, expected.limit_ms), "slower"),
        (_exceeds(measured.memory_mb, expected.limit_mb), "more memory"),
        (_is_faster(measured, expected), "faster"),
    ]
    return np.select([applies for applies, _ in checks], [verdict for _, verdict in checks], "same")


def confirmed_verdicts(first: np.ndarray, measured: Measured, expected: Expected, evidence: Evidence) -> np.ndarray:
    """The verdicts after --confirm."""
    slower = _is_worse(measured.time_ms, expected.limit_ms, evidence.repeat_ms, evidence.time_decision)
    larger = _is_worse(measured.memory_mb, expected.limit_mb, evidence.repeat_mb, evidence.memory_decision)
    suspect = np.isin(first, SUSPECT)
    is_open = suspect | np.isin(first, ["same", "faster"])
    return np.select([is_open & slower, is_open & larger, suspect], ["slower", "more memory", "cleared"], first)


def separate_verdicts(
    verdicts: np.ndarray, measured: Measured, expected: Expected, evidence: Evidence
) -> tuple[np.ndarray, np.ndarray]:
    """The verdicts on time and on memory. A series' own verdict names only one, though both may have changed."""
    over_time, over_memory = (
        _exceeds(measured.time_ms, expected.limit_ms),
        _exceeds(measured.memory_mb, expected.limit_mb),
    )
    larger = _is_worse(measured.memory_mb, expected.limit_mb, evidence.repeat_mb, evidence.memory_decision)
    _, smaller = memory_changes(expected.level_mb, measured.memory_mb, measured.memory_threshold)
    accepted = verdicts == "accepted"
    memory_alone = np.isin(verdicts, ["more memory", "cleared"]) | (accepted & larger & ~over_time)
    time = np.select(
        [~memory_alone, over_time, _is_faster(measured, expected)], [verdicts, "cleared", "faster"], "same"
    )
    checks: list[tuple[np.ndarray, np.ndarray | str]] = [
        (np.isnan(measured.memory_mb) | np.isnan(measured.time_ms), "unmeasured"),
        (np.isnan(expected.level_mb), np.where(accepted, "accepted", "new")),
        (larger, np.where(accepted, "accepted", "more memory")),
        (over_memory, "cleared"),
        (smaller, "less memory"),
    ]
    return time, np.select([applies for applies, _ in checks], [verdict for _, verdict in checks], "same")


def _is_faster(measured: Measured, expected: Expected) -> np.ndarray:
    return _exceeds(expected.recent_ms, measured.time_ms * (expected.limit_ms / expected.level_ms))


def _is_worse(value: Floats, limit: Floats, repeat: Floats, decision: np.ndarray) -> np.ndarray:
    """The comparison with the last good commit decides. Without one, a repeat within the limit clears the row."""
    by_history = _exceeds(value, limit) & (np.isnan(repeat) | _exceeds(repeat, limit))
    return np.where(decision == UNDECIDED, by_history, decision == WORSE)


def _exceeds(value: Floats, limit: Floats) -> np.ndarray:
    return value > limit * (1 + 1e-9)  # a value that is on its limit, but for rounding, passes
