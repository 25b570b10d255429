"""What each phase times, and how many iterations it gets."""

import itertools
from dataclasses import replace

import pytest
import torch

import fastrnn_bench as fb
from fastrnn_bench.measure.worker import budget, timers
from fastrnn_bench.measure.worker.jobs import JobRunner
from fastrnn_bench.measure.worker.optimiser import Optimiser
from fastrnn_bench.models import building, registry
from tests.bench.helpers import CPU, measure, task


@pytest.mark.parametrize(
    ("phase", "ms"), [("inference", 1), ("forward", 1), ("backward", 100), ("train", 101), ("step", 1101)]
)
def test_each_phase_times_its_own_part_and_never_the_setup(phase, ms, monkeypatch):
    now, grad_modes = [0.0], set()

    def costing(cost_ms, function):
        def call(*args):
            now[0] += cost_ms / 1e3
            return function(*args)

        return call

    @fb.register("clocked", group="lstm")
    def clocked(problem):
        model = building.module_model(problem, torch.nn.LSTM)
        model.forward.register_forward_pre_hook(lambda *call: grad_modes.add(torch.is_grad_enabled()))
        return model._replace(
            forward=costing(1, model.forward),
            backward_setup=costing(10, model.backward_setup),
            backward=costing(100, model.backward),
        )

    monkeypatch.setattr(Optimiser, "step", costing(1000, Optimiser.step))
    monkeypatch.setattr(Optimiser, "restore", costing(10_000, Optimiser.restore))
    monkeypatch.setattr(timers, "time", type("Clock", (), {"perf_counter": lambda: now[0]}))
    assert measure("clocked", phase).times_ms == pytest.approx([ms, ms])
    assert grad_modes == {phase != "inference"}


@pytest.mark.parametrize(
    ("seconds", "calls", "slow"),
    [
        ([0.01], 5, False),
        ([2.7], 2, True),
        ([9, 2.7], 3, True),
        ([0.1, 3, 3, 0.03], 5, False),  # two equally slow calls that are compilation, after a fast one
        ([8, 3, 0.03], 5, False),
    ],
)
def test_only_a_steadily_slow_model_gets_fewer_iterations(seconds, calls, slow, monkeypatch):
    now, costs = [0.0], itertools.chain(seconds, itertools.repeat(seconds[-1]))
    monkeypatch.setattr(budget, "time", type("Clock", (), {"perf_counter": lambda: now[0]}))

    def call():
        now[0] += next(costs)

    repeated = budget.repeat(call, budget.COMPILING)
    assert (len(repeated.results), repeated.slow) == (calls, slow)
    assert len(budget.repeat(call, budget.SAMPLING, count=7).results) == 7


def test_steps_are_undone_so_that_a_long_row_is_still_right():
    outcome = JobRunner(CPU).measure(replace(task("rnn_relu_cudnn", "step"), nloops=50))
    assert outcome.status == "ok", outcome.message


@pytest.mark.parametrize("name", [name for name in registry.models() if name.endswith(("_dropout", "_zoneout"))])
def test_dropout_and_zoneout_are_on_while_timing(name):
    runner = JobRunner(CPU)
    assert runner.measure(task(name, "forward", layers=2)).status == "ok"
    ((build,),) = runner._current.values()
    timed = build.timed.harness
    assert not torch.equal(timed.forward()[0], timed.forward()[0])
