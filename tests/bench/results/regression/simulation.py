"""Simulated nights through the gate's own tracker, rules and comparison with the last good commit.

`python -m tests.bench.results.regression.simulation SEEDS` prints the figures of docs/regressions.md. The simulation
skips only the files and frames around that code; test_simulation.py shows that `bench gate` gives the same verdicts
from files.

Every night has a new commit, numbered like the night. Repeats and the last good commit's run share their night's noise.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd

from fastrnn_bench.results.regression import paired
from fastrnn_bench.results.regression.confirming import gather_evidence
from fastrnn_bench.results.regression.shift import Software
from fastrnn_bench.results.regression.tracker import Tracker
from fastrnn_bench.results.regression.verdicts import FAILING, Measured, confirmed_verdicts, first_verdicts

SERIES, YEAR, ROUNDS = 300, 365, 3
CHANGED = 100  # how many of the series a regression affects
START, LATER = 60, 30  # the night on which it begins, and how many nights later it must still fail


def independent(sigma, generator, shape):
    return generator.normal(0, sigma, shape)


def drift(sigma, generator, shape, shared=False):
    """An AR(0.8) process whose standard deviation is `sigma`."""
    values = generator.normal(0, sigma, (shape[0], 1 if shared else shape[1]))
    for night in range(1, len(values)):
        values[night] = 0.8 * values[night - 1] + 0.6 * values[night]
    return np.broadcast_to(values, shape)


def two_runners(generator, shape):
    return np.broadcast_to(np.log(1.04) * (np.arange(shape[0])[:, None] // 7 % 2), shape)


@dataclass(frozen=True)
class Noise:
    nightly: Callable  # (generator, (nights, series)) -> the logarithm of the noise that lasts a night
    per_round: float = 0.005


NOISES = {
    "1.5% for each series and night": Noise(partial(independent, 0.015)),
    "Drift of 1% for each series": Noise(partial(drift, 0.01)),
    "Drift of 2%, shared": Noise(partial(drift, 0.02, shared=True)),
    "Two runners 4% apart, a week each": Noise(two_runners),
    "3.5% for each round": Noise(partial(independent, 0), np.hypot(0.035, 0.005)),
}
QUIET = Noise(partial(independent, 0.003))


@dataclass(frozen=True)
class Regression:
    factor: Callable  # (commits since the start, the night) -> the factor on the time
    start: int = START
    threshold: float = 0.05
    series: int = CHANGED


NO_REGRESSION = Regression(lambda since, night: 1)
STEP = Regression(lambda since, night: 1.1)
SMALL_STEP = Regression(lambda since, night: 1.03, threshold=0.02)
CREEP = Regression(lambda since, night: 1.005 ** (since + 1))
INTERMITTENT = Regression(lambda since, night: 1 if (night - START) % 2 else 1.5)
SECOND_NIGHT = Regression(lambda since, night: 2, start=1)
EVERYTHING = Regression(lambda since, night: 1.1, series=SERIES)


class Job:
    """A nightly job on a simulated machine."""

    def __init__(self, noise, regression, nights, seed, series=SERIES):
        self.regression, self.per_round, self.series = regression, noise.per_round, np.arange(series)
        self.generator = np.random.default_rng(seed)
        self.nightly = noise.nightly(self.generator, (nights, series))

    def measure(self, night, commit, series, rounds):
        """The times of those series, with a row for each round."""
        since = commit - self.regression.start
        factor = np.where((since >= 0) & (series < self.regression.series), self.regression.factor(since, night), 1)
        noise = self.nightly[night, series] + self.generator.normal(0, self.per_round, (rounds, len(series)))
        return factor * np.exp(noise)

    def verdicts(self, confirm):
        """Yields each night's measurements and verdicts."""
        tracker, count = Tracker(len(self.series)), len(self.series)
        for night in range(len(self.nightly)):
            rounds, software = self.measure(night, night, self.series, ROUNDS), Software(str(night), {})
            measured = Measured(
                series=self.series,
                row=np.full(count, night),
                model=self.series,
                status=np.full(count, "ok"),
                time_ms=np.median(rounds, axis=0),
                low_ms=rounds.min(axis=0),
                memory_mb=np.full(count, np.nan),
                accepted=np.zeros(count, bool),
                threshold=np.full(count, self.regression.threshold),
                memory_threshold=np.full(count, self.regression.threshold),
            )
            expected = tracker.expect(measured, software)
            verdicts = first_verdicts(measured, expected)
            if confirm:
                compare, repeat = partial(self.compare, night, measured, expected), partial(self.repeat, night)
                evidence = gather_evidence(verdicts, measured, expected, compare, repeat)
                verdicts = confirmed_verdicts(verdicts, measured, expected, evidence)
            tracker.learn(measured, expected, verdicts, software)
            yield measured, verdicts

    def compare(self, night, measured, expected, mask):
        def both_commits(wanted):
            series = self.series[mask][wanted]
            old, new = (self.measure(night, commit, series, 1)[0] for commit in (expected.good_row[series], night))
            return old, new, old * np.nan, new * np.nan

        noise, threshold = (
            paired.round_noise(measured.time_ms, measured.low_ms),
            np.tile(measured.threshold[mask], (2, 1)),
        )
        return paired.measure_until_decided(both_commits, threshold, noise).decisions(threshold, noise)

    def repeat(self, night, mask):
        times = np.median(self.measure(night, night, self.series[mask], ROUNDS), axis=0)
        return times, times * np.nan


def failures(noise, regression, nights, seed, confirm):
    """Whether each series failed, with a row for each night."""
    job = Job(noise, regression, nights, seed)
    return np.array([np.isin(verdicts, FAILING) for _, verdicts in job.verdicts(confirm)])


def red_nights(noise, seed, confirm, nights=YEAR):
    return failures(noise, NO_REGRESSION, nights, seed, confirm).any(axis=1).sum()


def caught(noise, regression, seed, confirm=True):
    """How many of the changed series fail on the regression's first night, and on each of the LATER nights after it."""
    nights = regression.start + LATER + 1
    return failures(noise, regression, nights, seed, confirm)[regression.start :, : regression.series].sum(axis=1)


def print_tables(seeds):
    def mean_and_worst(counts, worst):
        return f"{np.mean(counts):.1f} ({worst(counts)})"

    table = {}
    for name, noise in NOISES.items():
        row = table[name] = {}
        for confirm, mode in (True, "confirm"), (False, "history"):
            row[f"red, {mode}"] = mean_and_worst([red_nights(noise, seed, confirm) for seed in seeds], max)
            counts = np.array([caught(noise, STEP, seed, confirm) for seed in seeds])
            row[f"step, {mode}"] = mean_and_worst(counts[:, 0], min)
            row[f"step later, {mode}"] = mean_and_worst(counts[:, -1], min)
    print(pd.DataFrame(table).T.to_string())

    table = {}
    others = {"creep": CREEP, "intermittent": INTERMITTENT, "second night": SECOND_NIGHT, "everything": EVERYTHING}
    cases = [("3% step", "0.3%", QUIET, SMALL_STEP)]
    cases += [(kind, name, noise, regression) for kind, regression in others.items() for name, noise in NOISES.items()]
    for kind, name, noise, regression in cases:
        counts = np.array([caught(noise, regression, seed) for seed in seeds])
        table[kind, name] = {
            "first night": mean_and_worst(counts[:, 0], min),
            "later": mean_and_worst(counts[:, -1], min),
            "first red night": mean_and_worst((counts > 0).argmax(axis=1) + 1, max),
            "first night when all fail": mean_and_worst((counts == regression.series).argmax(axis=1) + 1, max),
        }
    print(pd.DataFrame(table).T.to_string())


if __name__ == "__main__":
    print_tables(range(int(sys.argv[1])))
