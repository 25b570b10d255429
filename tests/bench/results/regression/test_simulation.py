"""The gate's targets, on simulated years. docs/regressions.md has the figures over more seeds."""

import pytest

from fastrnn_bench.results.regression.history import read_runs
from fastrnn_bench.results.regression.policy import Policy
from fastrnn_bench.results.regression.timeline import timeline
from tests.bench.results.regression.nights import timed_row, write_night
from tests.bench.results.regression.simulation import (
    CHANGED,
    CREEP,
    EVERYTHING,
    INTERMITTENT,
    NOISES,
    QUIET,
    SECOND_NIGHT,
    SMALL_STEP,
    STEP,
    Job,
    Regression,
    caught,
    red_nights,
)

each_noise = pytest.mark.parametrize("noise", NOISES.values(), ids=NOISES)


@pytest.mark.slow
@each_noise
@pytest.mark.parametrize(("confirm", "most"), [(True, 2), (False, 6)], ids=["confirm", "history"])
def test_an_unchanged_job_is_quiet_all_year(noise, confirm, most):
    assert max(red_nights(noise, seed, confirm) for seed in range(2)) <= most


@each_noise
def test_a_step_is_caught_on_its_first_night_and_still_fails_a_month_later(noise):
    failing = caught(noise, STEP, seed=0)
    assert failing[0] >= 90 and failing[-1] >= 99


def test_a_small_step_is_caught_on_a_quiet_machine():
    failing = caught(QUIET, SMALL_STEP, seed=0)
    assert failing.min() >= 90 and failing[-1] == CHANGED


@pytest.mark.slow
@each_noise
def test_other_kinds_of_regression_are_caught_and_stay_red(noise):
    assert caught(noise, CREEP, seed=0)[-5:].min() == CHANGED
    assert caught(noise, INTERMITTENT, seed=0)[::2].min() == CHANGED
    assert caught(noise, SECOND_NIGHT, seed=0).min() == CHANGED


@pytest.mark.slow
@each_noise
def test_a_commit_that_slows_everything_is_not_put_down_to_the_machine(noise):
    failing = caught(noise, EVERYTHING, seed=0)
    assert failing[0] >= 270 and failing[-1] >= 297


def test_files_give_the_verdicts_that_the_simulation_does():
    job = Job(NOISES["1.5% for each series and night"], Regression(STEP.factor, start=15, series=8), 25, 0, series=20)
    expected, files = [], []
    for night, (measured, verdicts) in enumerate(job.verdicts(confirm=False)):
        times = enumerate(zip(measured.time_ms, measured.low_ms, strict=True))
        rows = [timed_row(f"model{number}", ms, low_ms=low_ms) for number, (ms, low_ms) in times]
        files.append(write_night(f"history/{night}", night, rows, commit=str(night)) / "results.csv")
        expected += list(verdicts)
    assert list(timeline(read_runs(files, []), Policy(0.05))["verdict"]) == expected
    assert {"new", "same", "slower"} <= set(expected)
