"""Judges one run against the runs before it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from fastrnn_bench.results.load import SERIES, valid_times
from fastrnn_bench.results.regression.confirming import gather_evidence
from fastrnn_bench.results.regression.history import History
from fastrnn_bench.results.regression.noise import Floats
from fastrnn_bench.results.regression.policy import Policy
from fastrnn_bench.results.regression.timeline import arrays, timeline, with_evidence
from fastrnn_bench.results.regression.verdicts import FAILING, Evidence, Expected, Measured, confirmed_verdicts
from fastrnn_bench.results.schema import UNDECIDED

# Measures some of a judgement's rows, and returns rows of comparisons.csv or of confirmations.csv for them.
MeasureRows = Callable[[pd.DataFrame], pd.DataFrame]


class CannotJudge(Exception):
    """The history says nothing about this run."""


@dataclass(frozen=True)
class Judgement:
    rows: pd.DataFrame  # the run's own and those that vanished from it, as `timeline` gives them
    earlier: pd.DataFrame  # the rest of the timeline, indexed by `row`
    history: History
    policy: Policy

    @property
    def worse(self) -> pd.DataFrame:
        """The failures, and the rows that would be failures if a rule did not make them only warn."""
        return self.rows[self.rows["verdict"].isin(FAILING)]

    @property
    def failures(self) -> pd.DataFrame:
        return self.worse[~self.worse["warn_only"]]

    @property
    def passed(self) -> bool:
        return self.failures.empty and bool(self.rows["time_ms"].notna().any())

    def accepted(self, chosen: pd.DataFrame, reason: str) -> Self:
        rows = self.rows.copy()
        rows.loc[chosen.index, ["verdict", "reason"]] = ["accepted", reason]
        return replace(self, rows=rows)


def judge(run_id: str, history: History, policy: Policy, allow_empty: bool = False) -> Judgement:
    """Judges that run of the history. It takes in what an earlier --confirm stored for the run."""
    is_own = history.results["run_id"] == run_id
    run, others = history.results[is_own].drop_duplicates(SERIES), history.results[~is_own]
    moment, devices = run["timestamp"].min(), run["device_name"].unique()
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
    rows = timeline(replace(history, results=pd.concat([run, before]), accepted=accepted), policy)
    own, earlier = rows[rows["run_id"] == run_id], rows[rows["run_id"] != run_id]
    return Judgement(pd.concat([own, _vanished(own, earlier)]), earlier, history, policy)


def confirm(
    judgement: Judgement, compare: MeasureRows, repeat: MeasureRows
) -> tuple[Judgement, pd.DataFrame, pd.DataFrame]:
    """The judgement after measuring afresh, with the repeats and the comparisons that it rests on.

    `compare` measures rows against their last good commit, and leaves out those for which it cannot.
    """
    rows = judgement.rows
    repeats, comparisons = [judgement.history.repeats[:0]], [judgement.history.comparisons[:0]]

    def decisions(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        comparisons.append(compare(rows[mask]))
        found = rows[mask][SERIES].merge(comparisons[-1], "left", on=SERIES)
        time, memory = (found[name].fillna(UNDECIDED).to_numpy() for name in ("time_decision", "memory_decision"))
        return time, memory

    def repeated(mask: np.ndarray) -> tuple[Floats, Floats]:
        repeats.append(repeat(rows[mask]))
        found = rows[mask][SERIES].merge(repeats[-1][valid_times(repeats[-1]).notna()], "left", on=SERIES)
        return found["median_ms"].to_numpy(), found["peak_mem_mb"].to_numpy()

    first, measured, expected = rows["first_verdict"].to_numpy(), arrays(Measured, rows), arrays(Expected, rows)
    # A series that only warns is usually a noisy one, which would take the most rounds.
    gather_evidence(np.where(rows["warn_only"], "", first), measured, expected, decisions, repeated)
    all_repeats, all_comparisons = pd.concat(repeats[1:] or repeats), comparisons[-1]
    confirmed = with_evidence(rows, all_repeats, all_comparisons)
    confirmed["verdict"] = confirmed_verdicts(first, measured, expected, arrays(Evidence, confirmed))
    return replace(judgement, rows=confirmed), all_repeats, all_comparisons


def _vanished(own: pd.DataFrame, earlier: pd.DataFrame) -> pd.DataFrame:
    """A row for each series that has had a time since it was last accepted, and that the run lacks."""
    last = earlier[~earlier["series"].isin(own["series"])].drop_duplicates("series", keep="last")
    return last[last["time_ms"].notna() | (last["timed_row"] >= 0)].assign(
        **{name: own[name].iloc[0] for name in ("run_id", "timestamp")},
        **dict.fromkeys(("first_verdict", "verdict"), "vanished"),
        **dict.fromkeys(("message", "reason", "good_commit"), ""),
        **dict.fromkeys(("median_ms", "time_ms", "peak_mem_mb", "level_ms", "limit_ms", "repeat_ms"), np.nan),
        status="skipped",
    )


def _devices(results: pd.DataFrame) -> str:
    return ", ".join(results["device_name"].unique())
