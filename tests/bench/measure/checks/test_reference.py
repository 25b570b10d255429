"""The check against fp64 that every measured row gets."""

from dataclasses import replace

import pytest
import torch

import fastrnn_bench as fb
from fastrnn_bench import factory
from fastrnn_bench.measure.checks.reference import Reference
from fastrnn_bench.measure.worker.harness import ModelHarness
from fastrnn_bench.measure.worker.jobs import JobRunner
from fastrnn_bench.models import building
from fastrnn_bench.models.plugins import load_plugins
from fastrnn_bench.models.workloads import cells
from fastrnn_bench.models.workloads.cells import LSTM
from tests.bench.helpers import CPU, FAULTY, measure, task


@pytest.mark.parametrize(
    ("model", "phase", "message"),
    [
        ("nan", "forward", "y holds NaN"),
        ("drifts", "inference", "y is off by 1.0e-02"),
        ("grows", "forward", "y has shape (8, 3, 6), not (4, 3, 6)"),
        ("swapped_gates", "train", "y is off by"),
        ("frozen_bias", "backward", "gradient of bias_hh_l0 is missing"),
        ("steep_gradient", "train", "gradient of weight_hh_l0 is off by 1.0e-02"),
        ("stale_weights", "step", "the output does not follow a change of the weights"),
    ],
)
def test_a_planted_fault_is_wrong_and_does_not_affect_the_next_model(model, phase, message):
    load_plugins([FAULTY])
    runner = JobRunner(CPU)
    outcome = runner.measure(task(model, phase))
    assert outcome.status == "wrong"
    assert outcome.message.startswith(message)
    assert runner.measure(task("sound", phase)).status == "ok"


def test_the_reference_is_torchs_lstm_and_names_every_tensor():
    case = task("cudnn", layers=2, bidirectional=True).case
    reference = Reference(LSTM, case, CPU)
    problem = reference.problem()
    harness = ModelHarness(building.module_model(problem, torch.nn.LSTM), problem, None, autograd=True)
    findings = reference.check(harness.iterate(backward=True), harness.gradients())
    gradients = {f"gradient of {name}" for name in ["x", *torch.nn.LSTM(1, 1, 2, bidirectional=True).state_dict()]}
    assert {finding.tensor for finding in findings} == {"y", "h", "c"} | gradients
    assert max(finding.error for finding in findings) < 1e-6


@pytest.mark.parametrize("precision", ["fp16", "bf16", "amp-fp16", "amp-bf16"])
def test_low_precisions_really_round_and_still_pass(precision):
    outcome = measure("py", precision=precision)
    assert outcome.status == "ok", outcome.message
    assert outcome.rel_error > 1e-4


def test_a_model_that_is_right_only_without_zoneout_is_wrong():
    @fb.register("breaks", group="lstm", computes="lstm_zoneout")
    def breaks(problem):
        model = building.module_model(problem, torch.nn.LSTM)
        factor = torch.nan if problem.zoneout else 1
        return model._replace(forward=lambda x, state: model.forward(x * factor, state))

    outcome = measure("breaks", "forward")
    assert (outcome.status, outcome.message) == ("wrong", "the result holds NaN or infinity")


@pytest.mark.parametrize(("distance", "forgiven"), [(1e-7, True), (1e-2, False)])
def test_relu_may_take_the_other_slope_only_close_to_its_kink(distance, forgiven):
    case = task("", seq_len=1).case
    drawn = cells.RNN_RELU.make_problem(case)
    with torch.no_grad():
        (x, h), (w_ih, w_hh, b_ih, b_hh) = drawn.inputs, drawn.weights.values()
        b_ih[0] += distance - (x[0, 0] @ w_ih[0] + h[0, 0] @ w_hh[0] + b_ih[0] + b_hh[0])
    reference = Reference(replace(cells.RNN_RELU, make_problem=lambda case: drawn), case, CPU)

    problem = reference.problem()
    problem.grad_output[0, 0, 0] = 0  # as if that unit had been rounded to below zero
    harness = ModelHarness(
        building.module_model(problem, lambda *a, **k: torch.nn.RNN(*a, **k, nonlinearity="relu")), problem, None, True
    )
    findings = reference.check(harness.iterate(backward=True), harness.gradients())
    assert max(finding.error for finding in findings) > 1e-2
    assert all(finding.passed for finding in findings) == forgiven
    assert max(finding.tolerance for finding in findings[:2]) == 3e-5  # the outputs get no allowance


def test_an_unchecked_model_still_needs_every_gradient():
    @fb.register("idle", group="lstm")
    def idle(**kwargs):
        model = factory.pytorch_lstm_creator(**kwargs)
        return model._replace(params=[*model.params, torch.ones(1, requires_grad=True)])

    outcome = measure("idle")
    assert (outcome.status, outcome.message) == ("wrong", "a gradient of params is missing")
