"""The range in which another round of a row would probably fall."""

import pandas as pd

from fastrnn_bench.results.load import valid_times

ONE_ROUND_SPREAD = 0.05  # assumed for a single round, which cannot show how much processes differ


def time_ranges(rows: pd.DataFrame) -> pd.DataFrame:
    """`low` and `high` in ms, and `spread`: half their distance, relative to the median. One sample has no range."""
    time, repeated = valid_times(rows), is_repeated(rows)
    assumed = (rows["std_ms"] / time).clip(lower=ONE_ROUND_SPREAD)
    low = rows["low_ms"].where(repeated, time * (1 - assumed))
    high = rows["high_ms"].where(repeated, time * (1 + assumed))
    return pd.DataFrame({"low": low, "high": high, "spread": ((high - low) / time / 2).where(repeated, assumed)})


def is_repeated(rows: pd.DataFrame) -> pd.Series:
    return rows["rounds"].fillna(0).astype(int) > 1
