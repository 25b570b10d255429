"""What its earlier nights say a series should measure tonight, and how much more is too much.

The work is done on logarithms, so that all noise and all margins are relative. Every figure is a median or a
quantile, which a few wild nights do not move.
"""

import numpy as np
import pandas as pd

RECENT_NIGHTS = 14
SUSTAINED_NIGHTS = 5  # a level counts as sustained once most of this many nights in a row have held it
NOISE_NIGHTS = 60
YOUNG_NIGHTS = 5
SIGMAS = 2
ASSUMED_NOISE = 0.02  # where one process is all there is; graph replay on an H100 repeats within this

_JUMP_QUANTILE = 2 / 3
_JUMP_IN_SIGMAS = 1.368  # that quantile of |a − b|, for two normal samples
_MEDIAN_VARIANCE = np.pi / 2  # of a median of n normal samples, in units of σ² / n


def expectations(values: pd.Series, era: pd.Series, threshold: float, least: pd.Series | None = None) -> pd.DataFrame:
    """For each value, from the earlier ones of its era: the `recent` level, the `level` that it is held to, the `noise`
    and the `limit`. The first of an era gets none.

    `values` are positive, and in order of era and then of time. `least` is each night's fastest round.
    """
    logs = pd.Series(np.log(values))
    nights = logs.groupby(era).cumcount() + 1
    noise = _noise(logs, era, nights).mask(nights <= 2, 0)  # a single jump may as well be a change
    if least is not None:
        noise = noise.clip(lower=_noise_of_rounds(logs - np.log(least.where(least > 0)), era, nights))

    recent = _medians(logs, era, RECENT_NIGHTS)
    sustained = _medians(logs, era, SUSTAINED_NIGHTS).where(nights > SUSTAINED_NIGHTS // 2)
    best = sustained.groupby(era).cummin() + noise  # the best of many medians owes about one σ to luck
    level = np.fmin(recent, best)
    # The level is itself uncertain, and the more so the fewer nights it rests on.
    doubt = SIGMAS * noise * np.sqrt(1 + _MEDIAN_VARIANCE / nights.clip(upper=RECENT_NIGHTS))
    limit = level + doubt.clip(lower=np.log1p(threshold))

    after = pd.DataFrame({"recent": np.exp(recent), "level": np.exp(level), "limit": np.exp(limit), "noise": noise})
    return after.groupby(era).shift()


def _noise(logs: pd.Series, era: pd.Series, nights: pd.Series) -> pd.Series:
    """σ, from the jumps between nights: unlike the spread around a level, a step or a creep does not inflate those."""
    jumps = logs.groupby(era).diff().abs()
    # One wild night makes two jumps, too many among the first few. There, the way back from it is not counted.
    jumps = jumps.mask(nights <= YOUNG_NIGHTS, np.fmin(jumps, logs.groupby(era).diff(2).abs()))
    windows = jumps.groupby(era).rolling(NOISE_NIGHTS, min_periods=1)
    return windows.quantile(_JUMP_QUANTILE, interpolation="lower").droplevel(0).fillna(0) / _JUMP_IN_SIGMAS


def _noise_of_rounds(lead: pd.Series, era: pd.Series, nights: pd.Series) -> pd.Series:
    """A few nights can agree by luck, so a young series is taken to be as noisy as its rounds.

    `lead` is how far each night's fastest round is below its median. The slowest round would show spikes instead.
    """
    lead = lead.where(lead > 0, ASSUMED_NOISE * (nights <= 2))[nights < YOUNG_NIGHTS]
    return _medians(lead, era, YOUNG_NIGHTS).reindex(nights.index, fill_value=0)


def _medians(values: pd.Series, era: pd.Series, nights: int) -> pd.Series:
    return values.groupby(era).rolling(nights, min_periods=1).median().droplevel(0)
