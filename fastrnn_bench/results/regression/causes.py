"""What else changed when a series got worse: a library, the commit, or the speed of the machine."""

import math
from collections.abc import Iterator

import pandas as pd

from fastrnn_bench.results.load import SERIES
from fastrnn_bench.results.regression.gate import Judgement

_RIVALS = [name for name in SERIES if name != "model"]


def likely_causes(judgement: Judgement) -> dict[str, list[str]]:
    """Each suspect, with the models whose failure it may explain."""
    failures = judgement.failures[judgement.failures["verdict"] != "vanished"]
    causes: dict[str, dict[str, None]] = {}
    for cause, model in (*_changes(failures, judgement.earlier), *_machine(failures, judgement)):
        causes.setdefault(cause, {})[model] = None
    return {cause: list(models) for cause, models in causes.items()}


def _changes(failures: pd.DataFrame, earlier: pd.DataFrame) -> Iterator[tuple[str, str]]:
    """Since the series' last good night, which for a lasting regression is not last night."""
    # A night that is known only from its acceptance has no versions.
    nights = earlier[
        earlier["era"].isin(failures["era"]) & earlier["time_ms"].notna() & (earlier["torch_version"] != "")
    ]
    by_era = dict(iter(nights.groupby("era")))
    for _, row in failures[failures["era"].isin(by_era)].iterrows():
        good = by_era[row["era"]]
        if row["verdict"] == "slower":  # a night just under the limit may be part of the regression already
            good = good[good["time_ms"] <= min(math.sqrt(row["level_ms"] * row["time_ms"]), row["limit_ms"])]
        elif row["verdict"] == "more memory":
            good = good[good["peak_mem_mb"] <= row["limit_mb"]]
        if good.empty:
            continue
        then = good.iloc[-1]
        for library in ("torch", "triton"):
            if (old := then[f"{library}_version"]) != (new := row[f"{library}_version"]):
                yield f"{library} went from {old or 'none'} to {new or 'none'}", row["model"]
        if then["commit"] and row["commit"] and then["commit"] != row["commit"]:
            yield f"the commits {then['commit'][:10]}..{row['commit'][:10]}", row["model"]


def _machine(failures: pd.DataFrame, judgement: Judgement) -> Iterator[tuple[str, str]]:
    slower, rows = (
        frame.assign(ratio=frame["time_ms"] / frame["level_ms"])
        for frame in (failures[failures["verdict"] == "slower"], judgement.rows[judgement.rows["verdict"] != "cleared"])
    )
    baselines = rows[[*_RIVALS, "model", "ratio"]].rename(columns={"model": "baseline", "ratio": "theirs"})
    pairs = slower[slower["model"] != slower["baseline"]].merge(baselines, on=[*_RIVALS, "baseline"])
    # Alike: by between half and twice as much.
    alike = ((pairs["theirs"] - 1) / (pairs["ratio"] - 1)).between(0.5, 2)
    for model, baseline in pairs.loc[alike, ["model", "baseline"]].itertuples(index=False):
        yield f"the machine, as the baseline {baseline} slowed alike", model
