"""Follows the series of one device from night to night, and sets their limits.

    limit = level + the machine's shift, if that is excused + max(threshold, k σ)

All terms are logarithms. Only nights that passed are learned from, so a lasting regression never becomes normal.
"""

import numpy as np

from fastrnn_bench.results.regression.levels import LEVEL_NIGHTS, SUSTAINED_NIGHTS, Indices, Levels, append
from fastrnn_bench.results.regression.noise import Floats, cautious_noise, sigmas_for, typical_noise, upper_median
from fastrnn_bench.results.regression.paired import MIN_MEMORY_MB
from fastrnn_bench.results.regression.shift import Machine, Software, shared_shift
from fastrnn_bench.results.regression.verdicts import FAILING, Expected, Measured
from fastrnn_bench.results.threshold import MEMORY_SLACK_MB

YOUNG_NIGHTS = 5  # a series with fewer nights is taken to be at least as noisy as its rounds
ASSUMED_NOISE = 0.02  # for a series of which nothing is known; graph replay on an H100 repeats within this
RECOVERY_NIGHTS = 14  # until a series has passed this often since it failed, the regression may be intermittent
RECOVERY_SIGMAS = 2  # a series that fails has to come back this close to its level, or to within the threshold
AT_LEVEL = 0.25  # a good night is within this share of the threshold above the level

_MEDIAN_VARIANCE = np.pi / 2  # the variance of a median of n normal samples, in units of σ² / n


class Tracker:
    """Call `expect` and then `learn` for each night, in order."""

    def __init__(self, series_count: int) -> None:
        self._time, self._memory, self._machine = Levels(series_count), Levels(series_count), Machine()
        self._round_noise = np.full((series_count, YOUNG_NIGHTS), np.nan)
        self._accepted_status = np.full(series_count, "", object)
        self._good_row, self._timed_row = np.full(series_count, -1), np.full(series_count, -1)
        self._passes_since_failure = np.full(series_count, np.inf)
        self._good_row_has_other_libraries = np.zeros(series_count, bool)
        self._software = Software("", {})
        self._nights_of_code = 0

    def expect(self, measured: Measured, software: Software) -> Expected:
        self._restart(measured.series[measured.accepted], measured.status[measured.accepted])
        series, threshold = measured.series, np.log1p(measured.threshold)
        sigmas = sigmas_for(np.isfinite(measured.time_ms).sum())

        own = self._time.noise(series)
        level = self._time.level(series, np.hypot(np.nan_to_num(own), self._machine.noise))
        excess = np.log(measured.time_ms) - level
        nights = self._time.nights[series]
        doubt = _doubt(nights)
        typical = typical_noise(own, nights, excess / doubt)
        noise = np.fmax(cautious_noise(own, nights, typical, sigmas), self._young_noise(series, typical))

        one_model = (measured.model == measured.model[0]).all()  # then a shift of all rows may well be that model's
        shift = 0.0 if one_model else shared_shift(excess, typical * np.median(doubt))
        excused = self._machine.excused(shift, threshold, software)
        allowance = np.maximum(excused, 0)
        # A machine that is fast tonight could hide a regression, so its shift is taken out of the excess.
        over_threshold = excess - np.minimum(excused, 0) > threshold
        level_mb, limit_mb = self._memory_limits(series, np.log1p(measured.memory_threshold), sigmas)
        failing = self._passes_since_failure[series] == 0
        margin = np.fmax(threshold, np.where(failing, RECOVERY_SIGMAS, sigmas) * noise * doubt)
        return Expected(
            level_ms=np.exp(level),
            limit_ms=np.exp(level + allowance + margin),
            recent_ms=np.exp(self._time.sustained(series)),
            level_mb=level_mb,
            limit_mb=limit_mb,
            shift=np.full(len(series), np.expm1(shift)),
            allowance=np.expm1(allowance),
            borderline=over_threshold | failing,
            accepted_status=self._accepted_status[series],
            good_row=self._good_row[series],
            timed_row=self._timed_row[series],
        )

    def learn(self, measured: Measured, expected: Expected, verdicts: np.ndarray, software: Software) -> None:
        timed, failed = np.isfinite(measured.time_ms), np.isin(verdicts, FAILING)
        passed = timed & ~failed
        series, times = measured.series[passed], np.log(measured.time_ms[passed])
        self._timed_row[measured.series[timed]] = measured.row[timed]
        self._passes_since_failure[measured.series[timed & failed]] = 0
        self._passes_since_failure[series] += 1
        self._nights_of_code = self._nights_of_code + 1 if software.is_same_code(self._software) else 1
        self._good_row_has_other_libraries |= bool(self._software.changes(software))
        self._software = software

        if 2 * passed.sum() > timed.sum():
            shift, threshold = np.log1p(expected.shift[0]), np.log1p(measured.threshold)
            self._machine.learn(self._time.machine_part(series, times), shift, threshold, software)
        self._time.learn(series, times, self._machine.log_time, same_code=self._nights_of_code > SUSTAINED_NIGHTS)
        above_fastest = times - np.log(np.where(measured.low_ms > 0, measured.low_ms, np.nan)[passed])
        append(self._round_noise, series, np.where(above_fastest > 0, above_fastest, np.nan))
        sized = passed & np.isfinite(measured.memory_mb)
        self._memory.learn(measured.series[sized], np.log(np.maximum(measured.memory_mb[sized], MIN_MEMORY_MB)))

        # A night with other libraries cannot be compared with, so any night that passes takes its place.
        good = passed & (self._is_at_level(measured, expected) | self._good_row_has_other_libraries[measured.series])
        self._good_row_has_other_libraries[measured.series[good]] = False
        self._good_row[measured.series[good]] = measured.row[good]

    def _restart(self, series: Indices, status: np.ndarray) -> None:
        """Forgets the nights before an accepted change."""
        self._time.restart(series)
        self._memory.restart(series)
        self._round_noise[series], self._accepted_status[series] = np.nan, status
        self._good_row[series] = self._timed_row[series] = -1
        self._passes_since_failure[series] = np.inf

    def _young_noise(self, series: Indices, typical: float) -> Floats:
        """A lower bound on the σ of a young series: how far its fastest rounds were below their medians."""
        nights, rounds = self._time.nights[series], upper_median(self._round_noise[series])
        nothing_known = np.isnan(rounds) & np.isnan(typical) & (nights <= 2)
        return np.select([nothing_known, nights < YOUNG_NIGHTS], [ASSUMED_NOISE, rounds], 0)

    def _memory_limits(self, series: Indices, threshold: Floats, sigmas: float) -> tuple[Floats, Floats]:
        noise = np.nan_to_num(self._memory.noise(series))
        level = np.exp(self._memory.level(series, noise))
        margin = np.maximum(threshold, sigmas * noise * _doubt(self._memory.nights[series]))
        return level, np.maximum(level * np.exp(margin), level + MEMORY_SLACK_MB)

    def _is_at_level(self, measured: Measured, expected: Expected) -> np.ndarray:
        """Whether later commits may be compared with this night's.

        To have passed is not enough: in a creep, each commit is close to the one before.
        """
        slowest = np.maximum(measured.time_ms, np.exp(self._time.sustained(measured.series)))
        slower = slowest > expected.level_ms * (1 + AT_LEVEL * measured.threshold)
        slack_mb = np.maximum(AT_LEVEL * measured.memory_threshold * expected.level_mb, MEMORY_SLACK_MB)
        larger = measured.memory_mb > expected.level_mb + slack_mb
        return ~slower & ~larger & (self._passes_since_failure[measured.series] >= RECOVERY_NIGHTS)


def _doubt(nights: Floats) -> Floats:
    """The factor by which the level's own uncertainty widens σ. It is 1.6 after one night, and 1.03 after 28."""
    return np.sqrt(1 + _MEDIAN_VARIANCE / nights.clip(1, LEVEL_NIGHTS))
