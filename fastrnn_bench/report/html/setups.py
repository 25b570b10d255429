"""Keeps apart the runs that had different plugins. A plugin can change what any model does, even a built-in one."""

from dataclasses import replace

import pandas as pd

from fastrnn_bench.report.provenance import plugins
from fastrnn_bench.results.regression.history import History


def by_plugins(history: History) -> History:
    """The history with the plugins in each device's name, so that only like is compared with like.

    A run without a run.json counts as one like the newest that has one. If all runs agree, nothing changes.
    """
    known = {run_id: plugins(description) for run_id, description in history.descriptions.items()}
    if len(set(known.values())) < 2:
        return history
    newest = max(known, key=lambda run_id: history.descriptions[run_id]["timestamp"])

    def renamed(rows: pd.DataFrame) -> pd.DataFrame:
        names = rows["run_id"].map(known).fillna(known[newest]).astype(str)
        return rows.assign(device_name=rows["device_name"] + (" with " + names).where(names != "", ""))

    frames = (history.results, history.accepted, history.repeats, history.comparisons)
    results, accepted, repeats, comparisons = map(renamed, frames)
    return replace(history, results=results, accepted=accepted, repeats=repeats, comparisons=comparisons)
