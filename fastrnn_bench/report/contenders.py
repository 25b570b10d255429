"""Finds a scoreboard's contender in each named case, and pairs it with the rows that it is held against.

The contender is our Triton model. Where a case has none, it is the only model beside the baseline. Rows are as
`noise.with_noise` gives them, with `time_ms` for those that may be ranked.
"""

from collections.abc import Callable
from typing import Literal

import pandas as pd

from fastrnn_bench.report import labels
from fastrnn_bench.results.baselines import is_loop

_CONTEST = [*labels.COMPARISON_GROUP, "case_name", "baseline", "launch", "phase"]
_OF_OTHER = ["row_index", "model", "status", "time_ms", "low", "high", "spread", "peak_mem_mb", "rel_error", "rivals"]


def contenders(rows: pd.DataFrame) -> pd.DataFrame:
    rows = rows[(rows["case_name"] != "") & (rows["baseline"] != "") & (rows["model"] != rows["baseline"])]
    rows = rows[~_is_loop_beside_baseline(rows)]
    is_ours = _ask(rows, lambda model, group: labels.promised_backend(model, group) == "triton")
    rows = rows[is_ours | ~is_ours.groupby([rows[name] for name in _CONTEST]).transform("any")]
    rows = rows[rows.groupby(_CONTEST)["model"].transform("size") == 1]
    return rows.assign(fell_back=[labels.used_fallback(row) for _, row in rows.iterrows()])


def against_baseline(own: pd.DataFrame, rows: pd.DataFrame) -> pd.DataFrame:
    return _with_ratios(_paired(own, rows[rows["model"] == rows["baseline"]], "left"))


def against_cudnn_best(own: pd.DataFrame, rows: pd.DataFrame) -> pd.DataFrame:
    """Only for the contenders that have such a rival, unless it is their baseline already."""
    best = rows[_is_cudnn_best(rows) & (rows["model"] != rows["baseline"])]
    return _with_ratios(_timed_against(own, best.sort_values("time_ms").drop_duplicates(_CONTEST)))


def lost_to_rivals(own: pd.DataFrame, rows: pd.DataFrame) -> pd.DataFrame:
    """The pairs in which any other rival is faster, the worst loss first."""
    others = rows[(rows["model"] != rows["baseline"]) & ~_is_cudnn_best(rows) & ~_is_loop_beside_baseline(rows)]
    pairs = _with_ratios(_timed_against(own, others))
    return pairs[pairs["speedup"] < 1].sort_values("speedup")


def _paired(own: pd.DataFrame, others: pd.DataFrame, how: Literal["left", "inner"]) -> pd.DataFrame:
    return own.merge(others[[*_CONTEST, *_OF_OTHER]], how, on=_CONTEST, suffixes=("", "_other"))


def _timed_against(own: pd.DataFrame, others: pd.DataFrame) -> pd.DataFrame:
    pairs = _paired(own, others, "inner")
    pairs = pairs[pairs["model"] != pairs["model_other"]]
    are_ranked = (pairs["rivals"] != "") & (pairs["rivals_other"] != "")
    return pairs.assign(speedup=(pairs["time_ms_other"] / pairs["time_ms"]).where(are_ranked))


def _with_ratios(pairs: pd.DataFrame) -> pd.DataFrame:
    compared = pairs["speedup"].notna()
    return pairs.assign(
        is_tie=(pairs["low"] <= pairs["high_other"]) & (pairs["low_other"] <= pairs["high"]),
        memory_ratio=(pairs["peak_mem_mb"] / pairs["peak_mem_mb_other"]).where(compared),
        error_ratio=(pairs["rel_error"] / pairs["rel_error_other"]).where(compared & (pairs["rel_error_other"] > 0)),
    )


def _is_cudnn_best(rows: pd.DataFrame) -> pd.Series:
    return rows["model"].str.endswith("cudnn_best")


def _is_loop_beside_baseline(rows: pd.DataFrame) -> pd.Series:
    """Where the baseline is one of torch's loops, it stands for them all."""
    return _ask(rows, is_loop) & _ask(rows, is_loop, "baseline")


def _ask(rows: pd.DataFrame, question: Callable[[str, str], bool], column: str = "model") -> pd.Series:
    return pd.Series(list(map(question, rows[column], rows["group"])), rows.index, bool)
