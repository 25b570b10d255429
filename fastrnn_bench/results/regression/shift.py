"""The shift that a whole machine shares on one night: a warm room, a busy host, or another runner of the same kind."""

from typing import NamedTuple

import numpy as np

from fastrnn_bench.results.regression.levels import NOISE_NIGHTS
from fastrnn_bench.results.regression.noise import MIN_PEERS, Floats, own_noise

_SIGMAS = 4.5  # σ is estimated from few independent nights when a machine drifts, so this is generous
_QUARTILE_SIGMAS = 0.6745  # how far a normal distribution's lower quartile lies below its median


class Software(NamedTuple):
    """What a night ran."""

    commit: str  # "" if it is not known, or the checkout had uncommitted changes
    libraries: dict[str, str]  # versions by name, the driver's too

    def changes(self, later: "Software") -> dict[str, tuple[str, str]]:
        """The old and the new version of each library that both nights name, where they differ."""
        versions = {name: (old, later.libraries.get(name, old)) for name, old in self.libraries.items()}
        return {name: (old, new) for name, (old, new) in versions.items() if old != new}

    def is_same_code(self, other: "Software") -> bool:
        return bool(self.commit) and self.commit == other.commit and not self.changes(other)


def shared_shift(excess: Floats, typical_noise: float) -> float:
    """How far above their levels nearly all series are, or 0 if there are too few to tell.

    It is the median, as long as the lower quartile agrees. So a regression of half the series is no shift.
    """
    excess = excess[np.isfinite(excess)]
    if len(excess) < MIN_PEERS:
        return 0.0
    quartile, median = np.quantile(excess, [0.25, 0.5], method="lower")
    return float(min(median, max(quartile + 2 * _QUARTILE_SIGMAS * typical_noise, 0)))


class Machine:
    """Remembers how one machine's speed varies, to tell its usual shifts from a change that slowed everything."""

    def __init__(self) -> None:
        self.log_time = 0.0  # the logarithm of its times on the latest night, relative to its first night
        self.noise = 0.0
        self._log_times = np.full((1, NOISE_NIGHTS), np.nan)
        self._at_usual_speed = self._latest = Software("", {})

    def excused(self, shift: float, threshold: Floats, software: Software) -> Floats:
        """The part of the shift that is put down to the machine, for series with those thresholds: all of it, or none.

        An unusual shift is excused only if the same code already ran here at the usual speed. With a new library or
        driver, any shift over the threshold is unusual.
        """
        same_code = software.is_same_code(self._at_usual_speed)
        return np.where(self._is_usual(shift, threshold, software) | same_code, shift, 0)

    def learn(self, log_times: Floats, shift: float, threshold: Floats, software: Software) -> None:
        """Adds a night on which most series passed. `log_times` holds each one's estimate of `log_time`."""
        if self._is_usual(shift, threshold, software).all():
            self._at_usual_speed = software
        self._latest = software
        log_times = log_times[np.isfinite(log_times)]
        if len(log_times) >= MIN_PEERS:
            self.log_time = float(np.median(log_times))
        self._log_times = np.append(self._log_times[:, 1:], [[self.log_time]], axis=1)
        self.noise = float(np.nan_to_num(own_noise(self._log_times)[0]))

    def _is_usual(self, shift: float, threshold: Floats, software: Software) -> np.ndarray:
        return abs(shift) <= np.maximum(threshold, 0 if self._latest.changes(software) else _SIGMAS * self.noise)
