"""What else changed when a series got worse: a library, the commit, or the speed of the machine."""

from collections.abc import Iterator

import pandas as pd

from fastrnn_bench.results.load import SERIES
from fastrnn_bench.results.regression.gate import Judgement
from fastrnn_bench.results.schema import WORSE

_RIVALS = [name for name in SERIES if name != "model"]


def last_good_nights(judgement: Judgement, rows: pd.DataFrame) -> Iterator[tuple[pd.Series, pd.DataFrame]]:
    """Groups the rows by the last night on which their series was good, and yields a row of that night with each group.

    For a lasting regression, that is not last night. A night that is known only from its acceptance is left out.
    """
    good_row = rows["good_row"].where(rows["verdict"] != "broken", rows["timed_row"])
    nights = judgement.earlier.loc[good_row[good_row >= 0]].set_axis(rows.index[good_row >= 0])
    for _, night in nights[nights["torch_version"] != ""].groupby("night"):
        yield night.iloc[0], rows.loc[night.index]


def likely_causes(judgement: Judgement) -> dict[str, list[str]]:
    """Each suspect other than a commit, with the models whose failure it may explain."""
    causes: dict[str, dict[str, None]] = {}
    for cause, model in (*_libraries(judgement), *_machine(judgement)):
        causes.setdefault(cause, {})[model] = None
    return {cause: list(models) for cause, models in causes.items()}


def suspect_commits(judgement: Judgement) -> list[tuple[str, str, pd.DataFrame]]:
    """The commit at which some failing series were last good, the bad one, and their rows. The most rows come first."""
    ranges: dict[tuple[str, str], list[pd.DataFrame]] = {}
    for then, rows in last_good_nights(judgement, _measured_failures(judgement)):
        good, bad = then["commit"], rows["commit"].iloc[0]
        if good and bad and good != bad:
            ranges.setdefault((good, bad), []).append(rows)
    found = ((good, bad, pd.concat(parts)) for (good, bad), parts in ranges.items())
    return sorted(found, key=lambda suspects: -len(suspects[2]))


def _measured_failures(judgement: Judgement) -> pd.DataFrame:
    return judgement.failures[judgement.failures["verdict"] != "vanished"]


def _libraries(judgement: Judgement) -> Iterator[tuple[str, str]]:
    for then, rows in last_good_nights(judgement, _measured_failures(judgement)):
        old, new = (judgement.history.software(row) for row in (then, rows.iloc[0]))
        for name, (before, after) in old.changes(new).items():
            cause = f"{name} went from {before or 'none'} to {after or 'none'}"
            yield from ((cause, model) for model in rows["model"])


def _machine(judgement: Judgement) -> Iterator[tuple[str, str]]:
    """It is no suspect for a series whose last good commit was faster on the same machine."""
    rows = judgement.rows[judgement.rows["verdict"] != "cleared"]
    rows = rows.assign(ratio=rows["time_ms"] / rows["level_ms"])
    slower = rows[(rows["verdict"] == "slower") & ~rows["warn_only"] & (rows["time_decision"] != WORSE)]
    baselines = rows[[*_RIVALS, "model", "ratio"]].rename(columns={"model": "baseline", "ratio": "theirs"})
    pairs = slower[slower["model"] != slower["baseline"]].merge(baselines, on=[*_RIVALS, "baseline"])
    # Alike: by between half and twice as much.
    alike = ((pairs["theirs"] - 1) / (pairs["ratio"] - 1)).between(0.5, 2)
    for model, baseline in pairs.loc[alike, ["model", "baseline"]].itertuples(index=False):
        yield f"the machine, as the baseline {baseline} slowed alike", model
