"""Judges one run against the runs before it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import pandas as pd

from fastrnn_bench.results.regression.history import History
from fastrnn_bench.results.regression.timeline import FAILING, SUSPECT, timeline, with_confirmations

CONFIRMATIONS = 2


class CannotJudge(Exception):
    """The history says nothing about this run."""


@dataclass(frozen=True)
class Judgement:
    rows: pd.DataFrame  # the run's own and those that vanished from it, as `timeline` gives them
    earlier: pd.DataFrame
    threshold: float
    repeats: pd.DataFrame | None = None

    @property
    def failures(self) -> pd.DataFrame:
        return self.rows[self.rows["verdict"].isin(FAILING)]

    @property
    def passed(self) -> bool:
        return self.failures.empty and bool(self.rows["time_ms"].notna().any())

    def confirmed_by(self, repeats: pd.DataFrame) -> Self:
        return self if repeats.empty else replace(self, rows=with_confirmations(self.rows, repeats), repeats=repeats)

    def accepted(self, reason: str) -> Self:
        rows = self.rows.copy()
        rows.loc[self.failures.index, ["verdict", "reason"]] = ["accepted", reason]
        return replace(self, rows=rows)


def judge(run: pd.DataFrame, history: History, threshold: float, allow_empty: bool = False) -> Judgement:
    run_id, moment, devices = run["run_id"].iloc[0], run["timestamp"].min(), run["device_name"].unique()
    others = history.results[history.results["run_id"] != run_id]
    ours = others[others["device_name"].isin(devices)]
    before = ours[ours["timestamp"] <= moment]
    if others.empty and not allow_empty:
        raise CannotJudge("the history has no other run. On the first night, pass --allow-empty-history.")
    if ours.empty and not others.empty:
        raise CannotJudge(f"the history has no run on {', '.join(devices)}, only on {_devices(others)}")
    if before.empty and not others.empty:
        raise CannotJudge(f"all of the history on {_devices(ours)} is later than this run, of {moment:%Y-%m-%d %H:%M}")

    accepted = history.accepted[
        history.accepted["device_name"].isin(devices) & (history.accepted["timestamp"] <= moment)
    ]
    rows = timeline(History(pd.concat([before, run]), accepted), threshold)
    own = rows["run_id"] == run_id
    last = rows[~rows["series"].isin(rows.loc[own, "series"])].drop_duplicates("series", keep="last")
    vanished = last[last["was_timed"]].assign(
        run_id=run_id, timestamp=moment, verdict="vanished", status="skipped", message="", reason=""
    )
    vanished[["median_ms", "time_ms", "peak_mem_mb", "level_ms", "limit_ms"]] = float("nan")
    return Judgement(pd.concat([rows[own], vanished]), rows[~own], threshold)


def confirm(judgement: Judgement, measure: Callable[[pd.DataFrame], pd.DataFrame]) -> Judgement:
    """Has `measure` repeat the suspects, each until a repeat clears it or all have agreed."""
    for _ in range(CONFIRMATIONS):
        suspects = judgement.rows[judgement.rows["verdict"].isin(SUSPECT)]
        if suspects.empty:
            break
        judgement = judgement.confirmed_by(pd.concat([judgement.repeats, measure(suspects)], ignore_index=True))
    return judgement


def _devices(results: pd.DataFrame) -> str:
    return ", ".join(results["device_name"].unique())
