"""Estimates how much a series varies from night to night, and how far noise alone may take it.

The noise, σ, is the standard deviation of a series' logarithm. A matrix has a row for each series and a column for
each night, the latest last. Nights before a series began are NaN.
"""

from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

FALSE_ALARM_RATE = 0.005  # the chance that noise alone fails the whole job on one night
MIN_PEERS = 10  # with fewer series, a job has no typical noise and no shared shift

_MIN_NIGHTS = 3  # a single difference between two nights may as well be a real change
_ESTABLISHED_NIGHTS = 10
_DRIFT_NIGHTS = 5  # nights this far apart share little of a machine's drift
_MAD_TO_SIGMA = 1.4826  # for a normal distribution; MAD is the median absolute deviation
_OUTLIER_SIGMAS = 4


def upper_median(values: Floats) -> Floats:
    """Each row's median, ignoring NaN. Of two middle values it takes the higher, so one lucky night sets no level."""
    count = np.isfinite(values).sum(axis=1)
    return np.sort(values, axis=1)[np.arange(len(values)), np.minimum(count // 2, values.shape[1] - 1)]


def own_noise(values: Floats) -> Floats:
    """Each series' σ from its own nights, or NaN if it has too few.

    The spread of its values is an upper bound. Once there are enough nights, σ also comes from the differences between
    them. Unlike the spread, these do not grow when the series steps or creeps, so a regression cannot widen its limit.
    """
    nights, spread = np.isfinite(values).sum(axis=1), _robust_sigma(values)
    apart, adjacent = (_robust_sigma(values[:, lag:] - values[:, :-lag]) / np.sqrt(2) for lag in (_DRIFT_NIGHTS, 1))
    # Nights that share a drift understate σ, but by less than these factors. A step disturbs adjacent nights least.
    established = np.minimum.reduce([spread, 1.3 * apart, 2.5 * adjacent])
    return np.select([nights < _MIN_NIGHTS, nights < _ESTABLISHED_NIGHTS], [np.nan, spread], established)


def sigmas_for(series_count: int) -> float:
    """How many σ a limit needs, if the whole job is to keep FALSE_ALARM_RATE (the Bonferroni correction)."""
    return NormalDist().inv_cdf(1 - FALSE_ALARM_RATE / max(series_count, 1))


def typical_noise(own: Floats, nights: Floats, deviations: Floats) -> float:
    """The σ of a typical series of the job, or NaN if the job is too small to have one.

    While the job is young, it comes from the spread of `deviations`, which are tonight's distances from the levels.
    """
    established, deviations = own[nights >= _ESTABLISHED_NIGHTS], deviations[np.isfinite(deviations)]
    if len(established) >= MIN_PEERS:
        return float(np.median(established))
    if len(deviations) < MIN_PEERS:
        return np.nan
    # A real change of many series widens only one side of the distribution, so the narrower side is used.
    return _MAD_TO_SIGMA * np.diff(np.quantile(deviations, [0.25, 0.5, 0.75], method="lower")).min()


def cautious_noise(own: Floats, nights: Floats, typical: float, sigmas: float) -> Floats:
    """The σ to set a limit with, given that a few nights can agree by luck.

    A series' own estimate is widened much as Student's t widens a normal quantile. It is then raised to the job's
    typical σ, unless the series has enough nights to show that it really is quieter.
    """
    nights = np.maximum(nights, 1)
    widened = own * (1 + sigmas**2 / (2 * np.maximum(nights, _ESTABLISHED_NIGHTS)))
    plausible = np.where(nights < _ESTABLISHED_NIGHTS, np.inf, own * np.exp(6 / np.sqrt(nights)))
    return np.fmax(widened, np.minimum(typical, plausible))


def _robust_sigma(values: Floats) -> Floats:
    """Each row's standard deviation about its median, without outliers."""
    deviations = np.abs(values - upper_median(values)[:, None])
    kept = deviations <= _OUTLIER_SIGMAS * _MAD_TO_SIGMA * upper_median(deviations)[:, None]
    return np.sqrt(np.square(np.where(kept, deviations, 0)).sum(axis=1) / np.maximum(kept.sum(axis=1) - 1, 1))
