"""Measures two commits in turn, so that both meet the same machine."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from fastrnn_bench.errors import InputError
from fastrnn_bench.measure.commits.runner import CannotRun, CommitRunner, OptionTable, commit_runner
from fastrnn_bench.repository import Commit
from fastrnn_bench.results.load import valid_times
from fastrnn_bench.results.regression.noise import Floats
from fastrnn_bench.results.schema import KEY

Say = Callable[[str], None]


def turns(round_number: int) -> tuple[int, int]:
    """The order of the old commit (0) and the new (1). It flips each round, so that a steady drift favours neither."""
    return (0, 1) if round_number % 2 else (1, 0)


class Alternation:
    """Measures the same rows at two commits. Calling it is a `paired.MeasureRound`."""

    def __init__(
        self,
        runners: tuple[CommitRunner, CommitRunner],
        options: OptionTable,
        rows: pd.DataFrame,
        progress: Say,
        first_old: pd.DataFrame | None = None,
    ) -> None:
        """`runners` are the old commit's and the new one's. `first_old` is the old one's first round, if it has run."""
        self._runners, self._options, self._rows, self._first_old = runners, options, rows, first_old
        self._progress, self._round_number = progress, 0
        self.latest = rows  # what was measured last

    def __call__(self, wanted: np.ndarray) -> tuple[Floats, Floats, Floats, Floats]:
        self._round_number += 1
        rows, figures = self._rows[wanted], {}
        for side in turns(self._round_number):
            measured = self._first_old if (self._round_number, side) == (1, 0) else None
            if measured is None:
                runner = self._runners[side]
                self._progress(f"Round {self._round_number}: {len(rows)} series to measure at {runner.name}")
                measured = runner.run_rows(self._options, rows)
            self.latest = measured
            found = rows[list(KEY)].merge(measured[valid_times(measured).notna()], "left")
            figures[side] = found["median_ms"].to_numpy(), found["peak_mem_mb"].to_numpy()
        (old_ms, old_mb), (new_ms, new_mb) = figures[0], figures[1]
        return old_ms, new_ms, old_mb, new_mb


def measure_both(commits: list[Commit], keywords: dict[str, Any], rounds: int, say: Say) -> list[pd.DataFrame]:
    """A run of each of two commits, with those keywords of `fastrnn_bench.run`. Each commit plans its own rows."""
    measured: list[list[pd.DataFrame]] = [[], []]
    with commit_runner(commits[0].hash) as old, commit_runner(commits[1].hash) as new:
        for round_number in range(1, rounds + 1):
            say(f"Round {round_number} of {rounds}")
            for side in turns(round_number):
                try:
                    measured[side].append((old, new)[side].run(keywords).rows)
                except CannotRun as cause:
                    raise InputError(f"the commit {commits[side]} cannot run: {cause}") from None
    return [_as_one_run(frames) for frames in measured]


def _as_one_run(rounds: list[pd.DataFrame]) -> pd.DataFrame:
    """Joins runs of one round each. As within a run, a round that is not ok decides its row."""
    rows = pd.concat(rounds, ignore_index=True)
    times = rows.groupby(list(KEY))["median_ms"]
    summarised = rows.assign(
        run_id=rows["run_id"].iloc[0],
        median_ms=times.transform("median"),
        low_ms=times.transform("min"),
        high_ms=times.transform("max"),
        peak_mem_mb=rows.groupby(list(KEY))["peak_mem_mb"].transform("max"),
        rounds=len(rounds),
    )
    faults_first = summarised.iloc[np.argsort(rows["status"] == "ok", kind="stable")]
    return faults_first.drop_duplicates(list(KEY)).sort_index()
