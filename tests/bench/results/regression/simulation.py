"""Sixty simulated nights through the real gate. Run as a module with a number of seeds, it prints the docs' table."""

import sys
from dataclasses import asdict

import numpy as np
import pandas as pd

from fastrnn_bench.results.regression.gate import confirm, judge
from fastrnn_bench.results.regression.history import History, read_accepted
from tests.bench.results.helpers import row

SERIES, NIGHTS, CHANGE = 100, 60, 30
NOISE, SPIKE, SPIKE_CHANCE = 0.02, 0.3, 0.03
KINDS = np.repeat(["steady", "step", "creep"], SERIES)


def true_times(night):
    since = max(0, night - CHANGE + 1)
    return np.select([KINDS == "step", KINDS == "creep"], [1.1 if since else 1, 1.005**since], 1)


def simulate(seed):
    """For each rule, the alarms that it raised, by night and series."""
    generator = np.random.default_rng(seed)
    blank = pd.DataFrame(asdict(row(str(number))) for number in range(len(KINDS))).assign(peak_mem_mb=np.nan)

    def measure(rows, night):
        noise = generator.normal(1, NOISE, len(rows)) * (1 + SPIKE * (generator.random(len(rows)) < SPIKE_CHANCE))
        times = true_times(night)[rows["model"].astype(int)] * noise
        moment = pd.Timestamp("2026-01-01", tz="UTC") + pd.Timedelta(days=night)
        return rows[blank.columns].assign(run_id=str(night), timestamp=moment, median_ms=times, low_ms=times)

    nights, alarms = [], {}
    for night in range(NIGHTS):
        run = measure(blank, night)
        if nights:
            judgement = judge(run, History(pd.concat(nights), read_accepted()), threshold=0.05)
            confirmed = confirm(judgement, lambda suspects, night=night: measure(suspects, night))
            for rule, alarmed in {
                "the gate with --confirm": run["model"].isin(confirmed.failures["model"]),
                "the gate without": run["model"].isin(judgement.failures["model"]),
                "5% slower than last night": run["median_ms"] > 1.05 * nights[-1]["median_ms"],
            }.items():
                alarms.setdefault(rule, np.zeros((NIGHTS, len(KINDS)), bool))[night] = alarmed
        nights.append(run)
    return alarms


def score(alarms):
    """Counts of series, out of 100."""
    creep = alarms[CHANGE:, KINDS == "creep"]  # it reaches 16% on the last night
    return {
        "false alarms": alarms[:, KINDS == "steady"].any(axis=0).sum(),
        "step on its first night": alarms[CHANGE, KINDS == "step"].sum(),
        "step on the last night": alarms[-1, KINDS == "step"].sum(),
        "creep": creep.any(axis=0).sum(),
        "creep's median size when caught, %": 100
        * (1.005 ** (np.median(creep.argmax(axis=0)[creep.any(axis=0)]) + 1) - 1),
    }


def average_scores(seeds):
    scores = [pd.DataFrame({rule: score(alarms) for rule, alarms in simulate(seed).items()}) for seed in range(seeds)]
    return sum(scores) / seeds


if __name__ == "__main__":
    print(average_scores(int(sys.argv[1])).round(1).to_string())
