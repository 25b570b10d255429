"""Shows each row's spread, and ranks the rows as far as their spreads allow."""

import pandas as pd

from fastrnn_bench.report import labels
from fastrnn_bench.results.load import valid_times
from fastrnn_bench.results.spread import ONE_ROUND_SPREAD, is_repeated, time_ranges

TIE_MARK = "="


def with_noise(results: pd.DataFrame) -> pd.DataFrame:
    """`labels.with_ranking`, with each row's range (`low`, `high`), and its `spread` and `rank` as text.

    A rank is "" for a row that is not ranked, and ends in TIE_MARK if it is shared.
    """
    rows = labels.with_ranking(results)
    time, ranges = valid_times(rows), time_ranges(rows)
    spread = ranges["spread"].fillna(ONE_ROUND_SPREAD).where(time.notna())
    rows = rows.assign(
        low=ranges["low"].fillna(time * (1 - spread)).clip(lower=0, upper=time),
        high=ranges["high"].fillna(time * (1 + spread)).clip(lower=time),
        spread=list(map(_spread_text, spread, is_repeated(rows))),
    )
    timed = labels.rankable(rows)
    return rows.assign(rank=_ranks(timed[timed["rivals"] != ""]).reindex(rows.index, fill_value=""))


def is_first(rank: str) -> bool:
    return rank.removesuffix(TIE_MARK) == "1"


def key(rows: pd.DataFrame) -> str:
    """Explains the spreads and the ranks of those rows."""
    assumed = f", and ~ is assumed{note}" if (note := one_round_note(rows)) else ""
    return f"± is half the range of the rounds{assumed}. Ranges that overlap share a rank ({TIE_MARK})."


def one_round_note(rows: pd.DataFrame) -> str:
    has_one = (valid_times(rows).notna() & ~is_repeated(rows)).any()
    return f" (for one round, its standard deviation or at least {ONE_ROUND_SPREAD:.0%})" if has_one else ""


def _spread_text(spread: float, is_measured: bool) -> str:
    if pd.isna(spread):
        return ""
    return ("±" if is_measured else "~") + (f"{spread:.1%}" if spread < 0.0095 else f"{spread:.0%}")


def _ranks(rows: pd.DataFrame) -> pd.Series:
    """A new rank begins only where every range before it ends below every range from there on."""
    rows = rows.sort_values("median_ms", kind="stable")
    ranking = rows.groupby([*labels.COMPARISON_GROUP, "launch", "phase", "rivals"]).ngroup()
    highest_before = rows["high"].groupby(ranking).cummax().groupby(ranking).shift(fill_value=-1)
    lowest_after = rows["low"][::-1].groupby(ranking).cummin()[::-1]
    place = (ranking.groupby(ranking).cumcount() + 1).where(highest_before < lowest_after).groupby(ranking).ffill()
    is_shared = place.groupby([ranking, place]).transform("size") > 1
    texts = [f"{number:.0f}{TIE_MARK * shared}" for number, shared in zip(place, is_shared, strict=True)]
    return pd.Series(texts, rows.index, str)
