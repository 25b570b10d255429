"""A series' level: the time, or the memory, that it is expected to take."""

import numpy as np
from numpy.typing import NDArray

from fastrnn_bench.results.regression.noise import Floats, own_noise, upper_median

Indices = NDArray[np.intp]

LEVEL_NIGHTS = 28
SUSTAINED_NIGHTS = 7  # a better level counts once most of this many nights in a row have held it
NOISE_NIGHTS = 90
MAX_LUCK = 0.15  # a larger gain is taken as real even if the code did not change

_MIN_NIGHTS_FOR_BEST = 5
_SUSTAINED_ERROR = 0.75  # the standard error of a median of SUSTAINED_NIGHTS, in σ, if the noise drifts


class Levels:
    """Remembers one quantity of every series, as logarithms, from the nights that passed."""

    def __init__(self, series_count: int) -> None:
        self.nights = np.zeros(series_count)
        self._values = np.full((series_count, LEVEL_NIGHTS), np.nan)
        self._without_machine = np.full((series_count, NOISE_NIGHTS), np.nan)
        self._best = np.full(series_count, np.inf)

    def restart(self, series: Indices) -> None:
        self.nights[series], self._best[series] = 0, np.inf
        self._values[series] = self._without_machine[series] = np.nan

    def learn(self, series: Indices, values: Floats, machine: float = 0, same_code: bool = False) -> None:
        """Adds a night. `machine` is the part of the values that all series share.

        `same_code` says that no code changed during the last SUSTAINED_NIGHTS, so that a small gain is luck.
        """
        append(self._values, series, values)
        append(self._without_machine, series, values - machine)
        self.nights[series] += 1
        sustained = self.sustained(series)
        better = sustained < self._best[series] - MAX_LUCK * same_code
        better &= self.nights[series] >= _MIN_NIGHTS_FOR_BEST
        self._best[series[better]] = sustained[better]

    def level(self, series: Indices, noise: Floats) -> Floats:
        """The median of recent nights, or the best sustained level if that is lower. The latter exposes a creep.

        The lowest of n medians lies about √(2 ln n) standard errors below the truth through luck alone. That is added
        back, so that the level does not keep sinking as the history grows.
        """
        luck = _SUSTAINED_ERROR * noise * np.sqrt(2 * np.log(np.maximum(self.nights[series], 1)))
        recent, best = upper_median(self._values[series]), self._best[series]
        # The recent nights are below the best level only if `learn` took their gain for luck.
        return np.where(np.isfinite(best), recent.clip(best, best + luck), recent)

    def sustained(self, series: Indices) -> Floats:
        return upper_median(self._values[series, -SUSTAINED_NIGHTS:])

    def noise(self, series: Indices) -> Floats:
        """Each series' own σ, without the noise that the whole machine shares."""
        return own_noise(self._without_machine[series])

    def machine_part(self, series: Indices, values: Floats) -> Floats:
        """Each series' estimate of the `machine` to learn these values with."""
        return values - upper_median(self._without_machine[series, -SUSTAINED_NIGHTS:])


def append(nights: Floats, series: Indices, values: Floats) -> None:
    """Adds a value to each of those rows, and drops the oldest."""
    nights[series, :-1] = nights[series, 1:]
    nights[series, -1] = values
