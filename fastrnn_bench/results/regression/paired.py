"""Decides whether one commit is worse than another, from rounds that measured the two in turn.

Both commits meet the same machine at the same time, so only the noise between rounds is left. More rounds are measured
until the answer is clear (a sequential test). A matrix has a row for each series and a column for each round, and
holds NaN for rounds that were not measured.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fastrnn_bench.results.regression.noise import Floats
from fastrnn_bench.results.schema import NOT_WORSE, UNDECIDED, WORSE
from fastrnn_bench.results.threshold import MEMORY_SLACK_MB

MIN_ROUNDS, MAX_ROUNDS = 3, 20
MIN_MEMORY_MB = 0.001  # keeps the logarithm finite

_TRIMMED = 0.2  # the share of the rounds that is dropped at each end, so that a spike does not count
_BEYOND_NOISE = 3.5  # standard errors between a regression and no change
_CLEAR_CUT = 2.5  # standard errors between the change and the threshold, to stop before MAX_ROUNDS
_MEDIAN_LEAD = 0.7  # the fastest of three rounds typically lies this many σ below their median


class Change(NamedTuple):
    """The logarithm of new over old, its standard error, and the number of rounds that both commits have."""

    size: Floats
    error: Floats
    rounds: np.ndarray


@dataclass(frozen=True)
class Rounds:
    """What has been measured of the old and the new commit."""

    old_ms: Floats
    new_ms: Floats
    old_mb: Floats
    new_mb: Floats

    def changes(self, least_noise: Floats | float) -> Change:
        """The change of time and of memory, as two rows. `least_noise` is a lower bound on one round's σ."""
        old_mb, new_mb = (np.maximum(mb, MIN_MEMORY_MB) for mb in (self.old_mb, self.new_mb))
        return change(np.stack([self.old_ms, old_mb]), np.stack([self.new_ms, new_mb]), least_noise)

    def decisions(self, thresholds: Floats, round_noise: float) -> np.ndarray:
        """The decisions on time and on memory, as two rows. `thresholds` has the same two rows, of fractions."""
        largest_mb = np.maximum(np.fmax.reduce(self.old_mb, axis=1), MIN_MEMORY_MB)
        thresholds = np.stack([thresholds[0], np.fmax(thresholds[1], MEMORY_SLACK_MB / largest_mb)])
        return decide(self.changes(np.array([[round_noise], [0]])), np.log1p(thresholds))


def round_noise(time_ms: Floats, low_ms: Floats) -> float:
    """The σ between the rounds of a typical row of one run, from how far its fastest round is below its median."""
    known = (time_ms > 0) & (low_ms > 0)
    return float(np.median(np.log(time_ms[known] / low_ms[known]))) / _MEDIAN_LEAD if known.any() else 0.0


def change(old: Floats, new: Floats, least_noise: Floats | float) -> Change:
    """The difference of the trimmed means (Yuen's test). `least_noise` is a lower bound on one round's σ."""
    (old_mean, old_error, old_rounds), (new_mean, new_error, new_rounds) = _trimmed_mean(old), _trimmed_mean(new)
    rounds = np.minimum(old_rounds, new_rounds)
    count = np.maximum(rounds, 1)
    measured = np.hypot(old_error, new_error) * (1 + 9 / count**2)  # a few rounds can agree by luck
    return Change(new_mean - old_mean, np.maximum(measured, least_noise * np.sqrt(2 / count)), rounds)


def decide(change: Change, threshold: Floats) -> np.ndarray:
    """WORSE if the change is over the threshold, a logarithm, and beyond the noise. NOT_WORSE if it is under it."""
    margin = np.where(change.rounds >= MAX_ROUNDS, 0, _CLEAR_CUT * change.error)
    worse = (change.size - margin > threshold) & (change.size > _BEYOND_NOISE * change.error)
    not_worse = change.size + margin <= threshold
    return np.select([change.rounds < MIN_ROUNDS, worse, not_worse], [UNDECIDED, WORSE, NOT_WORSE], UNDECIDED)


# Measures one round of both commits for the series that a mask selects. It returns the fields of `Rounds`, in order.
MeasureRound = Callable[[np.ndarray], tuple[Floats, Floats, Floats, Floats]]


def measure_until_decided(measure: MeasureRound, thresholds: Floats, noise: float, min_rounds: int = 1) -> Rounds:
    def undecided(rounds: Rounds) -> np.ndarray:
        time, memory = rounds.decisions(thresholds, noise) == UNDECIDED
        return time | (memory & np.isfinite(rounds.old_mb[:, 0] + rounds.new_mb[:, 0]))

    return measure_while(measure, thresholds.shape[1], undecided, min_rounds)


def measure_while(
    measure: MeasureRound, series_count: int, undecided: Callable[[Rounds], np.ndarray], min_rounds: int
) -> Rounds:
    """Measures each series until it is decided, one of the commits gives no time for it, or MAX_ROUNDS is reached."""
    values = np.full((4, series_count, max(MAX_ROUNDS, min_rounds)), np.nan)
    rounds, wanted = Rounds(*values), np.ones(series_count, bool)
    for number in range(values.shape[-1]):
        values[:, wanted, number] = measure(wanted)
        wanted = np.isfinite(rounds.old_ms[:, number] + rounds.new_ms[:, number])
        if number + 1 >= min_rounds:
            wanted &= undecided(rounds)
        if not wanted.any():
            break
    return rounds


def _trimmed_mean(values: Floats) -> tuple[Floats, Floats, np.ndarray]:
    """The trimmed mean of the rounds' logarithms, its standard error from the winsorised variance, and their count."""
    ordered = np.sort(np.log(values))
    count = np.isfinite(ordered).sum(axis=-1)
    cut = (_TRIMMED * count).astype(int)
    kept = np.where(count > 0, count - 2 * cut, np.nan)
    place, first, last = np.arange(ordered.shape[-1]), cut[..., None], (count - cut - 1)[..., None]
    mean = np.where((place >= first) & (place <= last), ordered, 0).sum(axis=-1) / kept
    winsorised = np.take_along_axis(ordered, place.clip(first, last), axis=-1)
    squares = np.where(place < count[..., None], np.square(winsorised - mean[..., None]), 0).sum(axis=-1)
    return mean, np.sqrt(squares / (kept * np.maximum(kept - 1, 1))), count
