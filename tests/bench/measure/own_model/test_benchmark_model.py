"""`benchmark_model` and `bench model`."""

import copy
import random
import subprocess
import sys
import threading
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.checkpoint import checkpoint

import fastrnn_bench as fb
import fastrnn_kernels as fk
from fastrnn_bench.measure.own_model import timing
from fastrnn_bench.measure.worker.budget import Budget
from fastrnn_kernels.nn import recurrent
from tests.bench.helpers import UNINSTALLED


@pytest.fixture(autouse=True)
def few_iterations(monkeypatch):
    for budget in "WARMUP", "SAMPLING":
        monkeypatch.setattr(timing, budget, Budget(seconds=0, min_calls=1, max_calls=1))


@dataclass
class Output:
    logits: torch.Tensor
    labels: torch.Tensor


class Speech(nn.Module):
    """It has a packed layer, a layer that is called twice, a cell in a loop, an unused layer, and state."""

    def __init__(self):
        super().__init__()
        self.norm, self.dropout = nn.BatchNorm1d(4), nn.Dropout(0.3)
        self.encoder = nn.LSTM(4, 8, 2, batch_first=True, dropout=0.2, bidirectional=True)
        self.twice, self.cell, self.unused = nn.GRU(16, 16), nn.LSTMCell(16, 5), nn.RNN(2, 2)

    def forward(self, x, lengths):
        x = self.dropout(self.norm(x.transpose(1, 2)).transpose(1, 2)) * (1 + random.random() + np.random.rand())
        packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        y = pad_packed_sequence(self.encoder(packed)[0])[0]
        state = None
        for step in self.twice(self.twice(y)[0][:4])[0]:
            state = self.cell(step, state)
        return Output(state[0].masked_fill(torch.arange(5) == 0, -torch.inf), state[0].argmax(1))


def speech():
    torch.manual_seed(0)
    return Speech(), (torch.randn(3, 7, 4, requires_grad=True), torch.tensor([2, 6, 5]))


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.head = nn.GRU(4, 16), nn.Linear(16, 3)

    def forward(self, x):
        return self.head(self.rnn(x)[0])


X = torch.randn(2, 3, 4)


def test_a_layer_that_is_called_through_its_forward_is_measured_too():
    class Direct(Tagger):
        def forward(self, x):
            return self.rnn.forward(x)[0] + self.rnn(x)[0]

    layer = fb.benchmark_model(Direct(), (X,)).iloc[0]
    assert list(layer[["layer", "calls", "status"]]) == ["rnn", 2, "ok"]


def test_every_layer_has_a_row_with_the_sizes_that_it_sees():
    frame = fb.benchmark_model(*speech()).set_index("layer")
    assert list(frame.index) == ["encoder", "twice", "cell", "unused", "total"]
    sizes = frame[["calls", "seq_len", "batch", "input_size", "hidden_size", "layers", "bidirectional", "packed"]]
    assert list(sizes.loc["encoder"]) == [1, 6, 3, 4, 8, 2, True, True]
    assert list(sizes.loc["twice"]) == [2, 6, 3, 16, 16, 1, False, False]
    assert "4 times in a loop" in frame.loc["cell", "reason"] and "scan" in frame.loc["cell", "reason"]
    assert "no kernel ran" in frame.loc["total", "reason"] and "did not call" in frame.loc["unused", "reason"]
    for prefix in "", "inference_":
        assert list(frame[prefix + "status"]) == ["ok", "ok", "unchecked", "skipped", "ok"]
        assert frame.loc[["encoder", "twice", "total"], prefix + "rel_error"].between(1e-9, 1e-5).all()
        before = frame[prefix + "before_ms"]
        assert frame.loc["total", prefix + "share"] == pytest.approx(before.iloc[:-1].sum() / before["total"])


def test_the_model_its_inputs_and_the_random_state_are_left_as_they_were():
    model, inputs = speech()
    model.norm.eval()
    model.encoder.weight_hh_l0.grad = torch.ones(32, 8)
    state, text, x = copy.deepcopy(model.state_dict()), repr(model), inputs[0].clone()
    generators = torch.get_rng_state(), random.getstate(), np.random.get_state()[1].copy()
    with torch.no_grad():
        assert fb.benchmark_model(model, inputs)["status"].iloc[-1] == "ok"
    torch.testing.assert_close((model.state_dict(), inputs[0]), (state, x), rtol=0, atol=0)
    assert repr(model) == text and model.training and not model.norm.training and inputs[0].grad is None
    assert [name for name, weight in model.named_parameters() if weight.grad is not None] == ["encoder.weight_hh_l0"]
    assert (model.encoder.weight_hh_l0.grad == 1).all() and not model.encoder._forward_pre_hooks
    assert torch.equal(torch.get_rng_state(), generators[0]) and random.getstate() == generators[1]
    assert (np.random.get_state()[1] == generators[2]).all()


@pytest.mark.parametrize(
    ("fault", "statuses"),
    [
        (lambda y: y * 1.001, ["wrong", "wrong"]),
        (lambda y: y + 0.001 * (y - y.detach()), ["wrong", "ok"]),  # only the gradient is off
        (lambda y: y * torch.nan, ["wrong", "wrong"]),
    ],
)
def test_a_fault_in_our_modules_is_found_in_the_layer_and_in_the_model(fault, statuses, monkeypatch):
    format_results = recurrent.format_results
    monkeypatch.setattr(recurrent, "format_results", lambda *args: (fault(format_results(*args)[0]), args[3][0]))
    frame = fb.benchmark_model(Tagger(), (X,))
    assert frame[["status", "inference_status"]].to_numpy().tolist() == [statuses, statuses]


def test_a_model_that_depends_on_the_exact_type_is_wrong_although_its_layer_is_right():
    class Picky(Tagger):
        def forward(self, x):
            return super().forward(x) * (1 + (type(self.rnn) is nn.GRU))

    assert list(fb.benchmark_model(Picky(), X)["status"]) == ["ok", "wrong"]


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.RNN(4, 6, nonlinearity="relu"),
        lambda: fk.convert(nn.LSTM(4, 6)),
        lambda: nn.utils.weight_norm(nn.GRU(4, 6), "weight_hh_l0"),
        lambda: nn.utils.parametrizations.weight_norm(nn.GRU(4, 6), "weight_hh_l0"),
    ],
)
def test_a_bare_converted_or_weight_normed_layer_is_measured(make):
    frame = fb.benchmark_model(make(), {"input": X})
    assert list(frame["layer"]) == ["model", "total"] and list(frame["status"]) == ["ok", "ok"]


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_layer_is_checked(reentrant):
    class Checkpointed(Tagger):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=reentrant)

    frame = fb.benchmark_model(Checkpointed(), (X.clone().requires_grad_(),))
    assert list(frame["status"]) == ["ok", "ok"] and frame["rel_error"].between(1e-9, 1e-5).all()


def test_autocast_around_the_call_sets_the_precision():
    with torch.autocast("cpu", torch.bfloat16):
        frame = fb.benchmark_model(Tagger(), (X,))
    assert frame["precision"][0] == "amp-bf16" and set(frame["status"]) == {"ok"}
    assert frame["rel_error"].between(1e-4, 0.05).all()


def test_a_phase_that_the_model_lacks_says_so_and_the_other_is_measured():
    class NeedsTargets(Tagger):
        def forward(self, x):
            assert not self.training, "pass the targets"
            return super().forward(x)

    for model, cause in (NeedsTargets(), "pass the targets"), (Tagger().requires_grad_(False), "no output"):
        total = fb.benchmark_model(model, (X,)).iloc[-1]
        assert cause in total["reason"] and np.isnan(total["speedup"]) and total["inference_status"] == "ok"


def test_a_model_without_recurrent_layers_says_so():
    (total,) = fb.benchmark_model(nn.Linear(4, 2), (X,)).itertuples()
    assert total.share == 0 and "calls no nn.LSTM" in total.reason and total.status == "unchecked"


def with_lock():
    model = Tagger()
    model.lock = threading.Lock()
    return model


@pytest.mark.parametrize(
    ("model", "inputs", "cause"),
    [
        (Tagger, (X,), "must be an nn.Module"),
        (Tagger(), [X], "must be a tuple"),
        (Tagger(), (X[..., :3],), "cannot run on these inputs.*Expected 4, got 3"),
        (Tagger().to("meta"), (X,), "not on meta"),
        (with_lock(), (X,), "copy.deepcopy"),
    ],
)
def test_bad_arguments_are_named(model, inputs, cause):
    with pytest.raises(ValueError, match=cause):
        fb.benchmark_model(model, inputs)


FILE = """
import torch

def build():
    print("loading")
    return torch.nn.GRU(4, 16), (torch.randn(2, 3, 4),)

def no_inputs():
    return torch.nn.GRU(4, 16)

def raises():
    raise KeyError("weights")
"""


def test_the_command_prints_a_report(bench, monkeypatch):
    monkeypatch.setenv("COLUMNS", "120")
    finished = bench("model", f"{__file__}:speech")
    assert finished.status == 0
    for text in "Speech on the CPU", "bidirectional, packed", "Inference", "No kernel ran", "scan", "of the time":
        assert text in finished.stdout


def test_the_command_fails_if_the_converted_model_is_wrong(bench, monkeypatch):
    Path("mine.py").write_text(FILE)
    monkeypatch.setattr(recurrent, "format_results", lambda module, call, y, states: (2 * y, states[0]))
    finished = bench("model", "mine.py:build")
    assert finished.status == 1 and "total is wrong" in finished.stdout and "loading" not in finished.stdout


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        ("mine.py", "expected FILE:FUNCTION"),
        ("missing.py:build", "not an existing .py file"),
        ("mine.py:biuld", "Did you mean 'build'"),
        ("mine.py:no_inputs", "must return (model, inputs)"),
        ("mine.py:raises", "raised KeyError"),
    ],
)
def test_the_command_names_a_bad_target(target, cause, bench):
    Path("mine.py").write_text(FILE)
    finished = bench("model", target)
    assert finished.status == 2 and cause in finished.stderr


@pytest.mark.slow
def test_under_the_interpreter_the_kernels_are_checked_and_not_timed():
    Path("mine.py").write_text(FILE)
    command = [sys.executable, "-m", "fastrnn_bench", "model", "mine.py:build"]
    finished = subprocess.run(command, env=UNINSTALLED | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    assert "triton-" in finished.stdout and "nothing was timed" in finished.stdout and " ms" not in finished.stdout


@pytest.mark.gpu
@pytest.mark.parametrize("autocast", [False, True])
def test_on_a_gpu_the_kernels_run_and_memory_is_measured(autocast):
    model, x = Tagger().cuda(), torch.randn(20, 8, 4, device="cuda")
    state = torch.cuda.get_rng_state()
    with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
        frame = fb.benchmark_model(model, (x,))
    assert frame["backend"].str.startswith("triton").all() and {*frame["status"], *frame["inference_status"]} == {"ok"}
    assert (frame[["before_peak_mem_mb", "after_peak_mem_mb"]] > 0).all().all()
    assert torch.equal(torch.cuda.get_rng_state(), state)
