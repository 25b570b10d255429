"""The groups beyond `lstm`, and the rules of measuring that they brought."""

import itertools
from dataclasses import replace

import pytest
import torch

import fastrnn_bench as fb
from fastrnn_bench import _compat
from fastrnn_bench.measure.checks.reference import Reference
from fastrnn_bench.measure.worker import budget, fuser
from fastrnn_bench.measure.worker.harness import ModelHarness
from fastrnn_bench.measure.worker.jobs import JobRunner
from fastrnn_bench.models import building, needs, registry
from fastrnn_bench.models.definition import Unsupported
from fastrnn_bench.models.functions import cells
from tests.bench.helpers import ROOT, task

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")

CPU = torch.device("cpu")
MODELS = dict(registry.models())
RECURRENT = [name for name, model in MODELS.items() if model.group not in ("lstm", "cnn") or model.on_request]


@pytest.mark.parametrize("name", RECURRENT)
def test_every_model_is_right_with_two_layers_and_directions(name, cheap_compile):
    """On a CPU the fused modules run in plain torch, which holds their creators against the references too."""
    phase = "forward" if name == "cudnn_layernorm" else "train"
    outcome = JobRunner(CPU).measure(task(name, phase, layers=2, bidirectional=True))
    assert outcome.status == "ok", outcome.message
    assert 0 < outcome.rel_error < 1e-5


def test_every_function_has_a_loop_a_fused_model_and_its_baseline():
    rivals = {}
    for model in MODELS.values():
        if model.group != "cnn" and model.function.baseline_at(task("", layers=2).case):
            rivals.setdefault(model.function.baseline, []).append(model)
    for baseline, models in rivals.items():
        assert baseline in [model.name for model in models]
        assert {needs.torchscript, needs.triton} <= {model.unavailable for model in models}


def test_the_docs_list_every_model():
    page = (ROOT / "docs/models.md").read_text()
    assert [name for name in MODELS if f"`{name}`" not in page] == []


def test_lengths_are_seeded_and_span_30_to_99_percent():
    def lengths(**changes):
        return cells.LSTM_VARLEN.draw(task("", input_size=1, hidden_size=1, batch=2000, **changes).case).lengths

    assert set(lengths(seq_len=100).tolist()) == set(range(30, 100))
    assert set(lengths(seq_len=8).tolist()) == set(range(3, 8))
    assert set(lengths(seq_len=1).tolist()) == {1}
    assert torch.equal(lengths(), lengths()) and not torch.equal(lengths(), lengths(seed=1))


def test_dropout_is_marked_only_where_it_drops_nothing():
    one, two = task("").case, task("", layers=2).case
    function = cells.LSTM_DROPOUT
    assert (function.caveat_at(one), function.baseline_at(one)) == ("drops nothing at one layer", "")
    assert (function.caveat_at(two), function.baseline_at(two)) == ("", "cudnn_dropout")


@pytest.mark.parametrize("name", [name for name, model in MODELS.items() if model.on_request])
def test_random_models_are_timed_with_their_rates_on(name):
    bench = JobRunner(CPU)
    assert bench.measure(task(name, "forward", layers=2)).status == "ok"
    timed = bench._current.timed.subject
    assert not torch.equal(timed.forward()[0], timed.forward()[0])


def test_a_random_model_that_is_sound_only_at_rate_0_is_wrong():
    @fb.register("breaks", group="lstm", computes="lstm_zoneout")
    def breaks(problem):
        model = building.module_model(problem, torch.nn.LSTM)
        factor = torch.nan if problem.zoneout else 1
        return model._replace(forward=lambda x, state: model.forward(x * factor, state))

    outcome = JobRunner(CPU).measure(task("breaks", "forward"))
    assert (outcome.status, outcome.message) == ("wrong", "the result holds NaN or infinity")


def test_steps_are_undone_so_that_a_long_row_is_still_right():
    outcome = JobRunner(CPU).measure(replace(task("rnn_relu_cudnn", "step"), nloops=50))
    assert outcome.status == "ok", outcome.message


@pytest.mark.parametrize(("distance", "forgiven"), [(1e-7, True), (1e-2, False)])
def test_relu_may_take_the_other_slope_only_close_to_its_kink(distance, forgiven):
    case = task("", seq_len=1).case
    drawn = cells.RNN_RELU.draw(case)
    with torch.no_grad():
        (x, h), (w_ih, w_hh, b_ih, b_hh) = drawn.inputs, drawn.weights.values()
        b_ih[0] += distance - (x[0, 0] @ w_ih[0] + h[0, 0] @ w_hh[0] + b_ih[0] + b_hh[0])
    reference = Reference(replace(cells.RNN_RELU, draw=lambda case: drawn), case, CPU)

    problem = reference.problem()
    problem.grad_output[0, 0, 0] = 0  # as if that unit had been rounded to below zero
    subject = ModelHarness(
        building.module_model(problem, lambda *a, **k: torch.nn.RNN(*a, **k, nonlinearity="relu")), problem, None, True
    )
    findings = reference.check(subject.iterate(backward=True), subject.gradients())
    assert max(finding.error for finding in findings) > 1e-2
    assert all(finding.passed for finding in findings) == forgiven
    assert max(finding.tolerance for finding in findings[:2]) == 3e-5  # the outputs get no allowance


@pytest.mark.parametrize("name", ["resnet18", "resnet18_jit"])
def test_a_resnet_is_unchecked_and_has_one_form(name, monkeypatch):
    pytest.importorskip("torchvision")
    monkeypatch.setattr("fastrnn_bench.models.functions.resnets.IMAGE_SIDE", 32)
    outcome = JobRunner(CPU).measure(task(name))
    assert (outcome.status, outcome.rel_error) == ("ok", None)
    assert outcome.message.startswith("unchecked")
    assert outcome.backend == ("torchscript" if name.endswith("jit") else "torch")
    with pytest.raises(Unsupported, match="more layers"):
        JobRunner(CPU).measure(task(name, layers=2))


@pytest.mark.parametrize(
    ("seconds", "calls", "slow"),
    [
        ([0.01], 5, False),
        ([2.7], 2, True),
        ([9, 2.7], 3, True),
        ([0.1, 3, 3, 0.03], 5, False),  # compiling, twice for as long
        ([8, 3, 0.03], 5, False),
    ],
)
def test_least_counts_give_way_only_for_steadily_slow_calls(seconds, calls, slow, monkeypatch):
    now, costs = [0.0], itertools.chain(seconds, itertools.repeat(seconds[-1]))
    monkeypatch.setattr(budget, "time", type("Clock", (), {"perf_counter": lambda: now[0]}))

    def call():
        now[0] += next(costs)

    repeated = budget.repeat(call, budget.SETTLING)
    assert (len(repeated.results), repeated.slow) == (calls, slow)
    assert len(budget.repeat(call, budget.SAMPLING, count=7).results) == 7


@pytest.mark.parametrize("choice", fuser.CHOICES, ids="=".join)
def test_a_fuser_or_executor_holds_for_its_own_case_only(choice):
    def switches():
        values = {name: _compat.swap_jit_switch(name, 1) for name in _compat.JIT_SWITCHES}
        for name, value in values.items():
            _compat.swap_jit_switch(name, value)
        return values

    bench, before = JobRunner(CPU), switches()
    assert bench.measure(task("jit", jit=(choice, ("cuda_pointwise_block_size", 64)))).status == "ok"
    assert switches() == before | fuser.CHOICES[choice] | {"cuda_pointwise_block_size": 64}
    bench.measure(task("py"))
    assert switches() == before
