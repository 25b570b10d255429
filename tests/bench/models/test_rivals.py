"""`cudnn_best`, the installable rivals, and models that keep their tensors in a layout of their own."""

import pytest
import torch

import fastrnn_bench as fb
from fastrnn_bench.measure.worker import alternatives
from fastrnn_bench.measure.worker.jobs import JobRunner
from fastrnn_bench.models import building, registry, requirements
from fastrnn_bench.models.definition import Unsupported
from fastrnn_bench.models.rivals import cudnn_api
from tests.bench.helpers import CPU, measure, task
from tests.bench.models.stub_cudnn import StubCudnn

BEST = "cudnn_best", "gru_cudnn_best", "rnn_tanh_cudnn_best", "rnn_relu_cudnn_best"


@pytest.fixture
def stub_cudnn(monkeypatch):
    """Installs a stub whose algorithms take the given milliseconds for a step. Trials read those, and no clock."""
    caches = [value for value in vars(cudnn_api).values() if hasattr(value, "cache_clear")]

    def install(step_ms, faulty=()):
        def trial_ms(model, task):
            model.harness.iterate(task.backward)
            return step_ms[model.backend.removeprefix("cudnn-")]

        numbers = cudnn_api.ALGORITHMS
        stub = StubCudnn([numbers[name] for name in step_ms], [numbers[name] for name in faulty])
        monkeypatch.setattr(cudnn_api, "_library", lambda: stub)
        monkeypatch.setattr(cudnn_api, "_use_current_stream", lambda: None)
        monkeypatch.setattr(alternatives, "trial_ms", trial_ms)
        return stub

    yield install
    for cache in caches:
        cache.cache_clear()


@pytest.mark.parametrize(("model", "proj_size"), [*((model, 0) for model in BEST), ("cudnn_best", 2)])
@pytest.mark.filterwarnings("ignore:LSTM with projections is not supported with oneDNN")
def test_cudnn_gets_the_problem_s_weights_and_states(model, proj_size, stub_cudnn):
    stub_cudnn({"standard": 1})
    sizes = {"layers": 2, "bidirectional": True, "proj_size": proj_size}
    for outcome in JobRunner(CPU).verify(task(model, **sizes)), measure(model, "step", **sizes):
        assert (outcome.status, outcome.backend) == ("ok", "cudnn-standard") and outcome.rel_error < 1e-5


def test_the_fastest_algorithm_that_passes_the_check_wins(stub_cudnn):
    step_ms = {"standard": 3, "persist_static": 2, "persist_dynamic": 1, "persist_static_small_h": 100}
    stub = stub_cudnn(step_ms, faulty=["persist_dynamic"])
    outcome = measure("cudnn_best", seq_len=20)
    assert (outcome.status, outcome.backend) == ("ok", "cudnn-persist_static")
    assert outcome.message == "cudnn-persist_dynamic is faster, but fails the check"
    assert stub.longest == {0: 20, 1: 20, 2: 20, 3: alternatives.HEAT_STEPS}


def test_a_row_is_wrong_if_every_algorithm_is(stub_cudnn):
    stub_cudnn({"standard": 1}, faulty=["standard"])
    assert measure("cudnn_best").status == "wrong"


def test_a_row_is_skipped_if_no_algorithm_takes_it(stub_cudnn):
    stub_cudnn({})
    with pytest.raises(Unsupported, match="status 3000"):
        measure("cudnn_best")


def test_a_rival_says_what_it_lacks(monkeypatch):
    monkeypatch.setattr(requirements.importlib.util, "find_spec", lambda name: None)
    assert "[rivals]" in registry.models()["flashrnn"].unavailable(CPU)
    assert "NVIDIA GPU" in registry.models()["cudnn_best"].unavailable(CPU)
    with pytest.raises(Unsupported, match="16, 32 or 64 units"):
        measure("flashrnn")


def test_a_rival_whose_backward_pass_does_not_compile_keeps_its_forward_rows():
    def backward(*args):
        raise SyntaxError("at 251:27:\n    y = tanh(c)\n        ^") from ValueError("Expected fp32, but got bf16")

    @fb.register("rival", group="lstm")
    def rival(problem):
        model = building.module_model(problem, torch.nn.LSTM)._replace(backward=backward)
        return building.skipped_on(SyntaxError, "it does not compile", model)

    runner = JobRunner(CPU)
    with pytest.raises(Unsupported, match="it does not compile: ValueError: Expected fp32, but got bf16"):
        runner.measure(task("rival", "train"))
    assert runner.measure(task("rival", "forward")).status == "ok"


@pytest.mark.parametrize(("slope", "status"), [(1.0, "ok"), (1.01, "wrong")])
def test_a_model_with_its_own_layout_is_checked_in_the_problem_s(slope, status):
    @fb.register("packed", group="rnn")
    def packed(problem):
        w_ih, w_hh, b_ih, b_hh = problem.weights.values()
        weight = problem.own_layout(torch.cat([w_ih, w_hh, (b_ih + b_hh)[:, None]], 1).T.contiguous())
        x, h0 = problem.inputs

        def forward(x, h):
            ys, w = [], weight + (slope - 1) * (weight - weight.detach())
            for step in x.unbind(1):
                ys.append(h := (torch.cat([step, h], 1) @ w[:-1] + w[-1]).tanh())
            return torch.stack(ys), h[None]

        inputs = problem.own_layout(x.transpose(0, 1).contiguous()), problem.own_layout(h0[0])
        return fb.ModelDef(inputs, [weight], forward, lambda ys: (ys[0], problem.grad_output), torch.autograd.backward)

    assert measure("packed", "step").status == JobRunner(CPU).verify(task("packed")).status == status


@pytest.mark.gpu
@pytest.mark.parametrize("model", BEST)
@pytest.mark.parametrize("launch", ["eager", "graph"])
def test_cudnn_s_best_is_right_on_a_gpu(model, launch):
    device = torch.device("cuda", 0)
    if reason := registry.models()[model].unavailable(device):
        pytest.skip(reason)
    with torch.cuda.stream(torch.cuda.current_stream()):  # a runner changes the stream
        outcome = JobRunner(device).measure(task(model, launch=launch, hidden_size=32, layers=2, precision="fp16"))
    assert outcome.status == "ok", outcome.message
