"""Summarises a row's rounds, and computes the speed-ups between rows."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from fastrnn_bench.results.schema import Finding, Row, Status, case_of

_UNMEASURED: dict[str, Any] = dict.fromkeys(
    ("median_ms", "low_ms", "high_ms", "mean_ms", "std_ms", "rounds", "samples", "peak_mem_mb", "setup_s")
)


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """The result of one row in one round."""

    status: Status
    message: str = ""
    backend: str = ""
    times_ms: Sequence[float] = ()
    peak_mem_mb: float | None = None
    setup_s: float | None = None
    rel_error: float | None = None
    findings: Sequence[Finding] = ()  # from `verify`
    trace: str = ""  # from `profile`, in Chrome's format


def with_outcome(row: Row, outcome: Outcome, earlier_rounds: Sequence[Sequence[float]]) -> Row:
    """The row after one more round. A round that is not ok decides the status, and leaves the row without times."""
    if outcome.status != "ok":
        return replace(
            row,
            status=outcome.status,
            message=outcome.message,
            backend=outcome.backend or row.backend,
            rel_error=outcome.rel_error,
            **_UNMEASURED,
        )

    rounds = [*earlier_rounds, outcome.times_ms]
    medians = [statistics.median(times) for times in rounds]
    samples = [time for times in rounds for time in times]
    return replace(
        row,
        message=row.message or outcome.message,
        backend=outcome.backend,
        median_ms=statistics.median(medians),
        low_ms=min(medians),
        high_ms=max(medians),
        mean_ms=statistics.fmean(samples),
        std_ms=statistics.stdev(samples) if len(samples) > 1 else None,
        rounds=len(rounds),
        samples=len(samples),
        peak_mem_mb=_largest(row.peak_mem_mb, outcome.peak_mem_mb),
        setup_s=_largest(row.setup_s, outcome.setup_s),
        rel_error=_largest(row.rel_error, outcome.rel_error),
    )


def with_speedups(rows: Sequence[Row]) -> Iterator[Row]:
    """Fills in `speedup`, except where the model or its baseline is wrong in any row of the case.

    An unchecked model may compute something else, so it gets none over a baseline that is checked.
    """
    wrong = {(row.model, case_of(row)) for row in rows if row.status == "wrong"}
    timed = [row for row in rows if row.median_ms and (row.model, case_of(row)) not in wrong]
    found = {(row.model, case_of(row), row.launch, row.phase): row for row in timed}
    for row in rows:
        own, other = (found.get((model, case_of(row), row.launch, row.phase)) for model in (row.model, row.baseline))
        speedup = None
        if own and other and (own.rel_error is not None or other.rel_error is None):
            speedup = other.median_ms / own.median_ms  # type: ignore[operator]
        yield row if speedup == row.speedup else replace(row, speedup=speedup)


def _largest(*values: float | None) -> float | None:
    return max((value for value in values if value is not None), default=None)
