"""`register_model`, and a creator in a group of its own."""

import pytest
import torch
from torch import nn

import fastrnn_bench as fb
import fastrnn_kernels as fk
from fastrnn_bench.measure.worker.jobs import JobRunner
from fastrnn_bench.models.definition import Unsupported
from tests.bench.helpers import CPU, measure, task


class Tagger(nn.Module):
    def __init__(self, dropout=0.0, scanned=False):
        super().__init__()
        self.embed, self.drop, self.head = nn.Embedding(9, 4), nn.Dropout(dropout), nn.Linear(6, 3)
        self.norm, self.unused = nn.BatchNorm1d(2), nn.Linear(1, 1)
        self.rnn = fk.Scan(nn.GRUCell(4, 6)) if scanned else nn.GRU(4, 6, 2, dropout=dropout)
        self.state_shape = (2, 6) if scanned else (2, 2, 6)

    def forward(self, words, shift):
        x = self.drop(self.embed(words) + shift)
        logits = self.head(self.norm(self.rnn(x, x.new_zeros(self.state_shape))[0]))
        return {"logits": logits, "words": words}


def register_tagger(**options):
    @fb.register_model("tagger")
    def tagger():
        return Tagger(**options), {"words": torch.randint(9, (5, 2)), "shift": torch.randn(4, requires_grad=True)}


def test_a_model_from_a_script_makes_ordinary_rows_whatever_the_sizes():
    register_tagger()
    rows = fb.run(group="tagger", device="cpu", phase="inference,step", rounds=1, nloops=1, hidden_size=[4, 8])
    assert rows["model"].tolist() == ["tagger_torch"] * 2 + ["tagger_triton"] * 2
    assert rows["status"].tolist() == ["ok", "ok", "skipped", "skipped"], rows["message"].tolist()
    assert set(rows["baseline"]) == {"tagger_torch"} and rows["rel_error"][:2].between(1e-9, 1e-5).all()


@pytest.mark.parametrize("options", [{}, {"dropout": 0.3}, {"scanned": True}], ids=str)
@pytest.mark.parametrize("precision", ["fp32", "bf16", "amp-bf16"])
def test_both_versions_pass_in_every_phase(options, precision):
    register_tagger(**options)
    runner = JobRunner(CPU)
    for model in "tagger_torch", "tagger_triton":
        for phase in "inference", "forward", "train", "step":
            outcome = runner.measure(task(model, phase, precision=precision))
            assert (outcome.status, outcome.message) == ("ok", "") and outcome.rel_error is not None


@pytest.mark.parametrize("options", [{}, {"dropout": 0.3}, {"scanned": True}], ids=str)
def test_a_layer_whose_gradient_is_wrong_is_caught(options, monkeypatch):
    layer = fk.Scan if options.get("scanned") else fk.GRU
    forward = layer.forward

    def faulty(self, *args):
        y, state = forward(self, *args)
        return y if self.engine == "torch" else y + 0.01 * (y - y.detach()), state

    monkeypatch.setattr(layer, "forward", faulty)
    register_tagger(**options)
    assert measure("tagger_triton", "forward").status == "ok"
    outcome = measure("tagger_triton")
    assert outcome.status == "wrong" and "gradient" in outcome.message


def test_a_model_that_carries_its_state_from_call_to_call_is_checked_from_its_start():
    class Streaming(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn, self.state = nn.GRU(3, 4), None

        def forward(self, x):
            y, state = self.rnn(x, self.state)
            self.state = state.detach()
            return y

    fb.register_model("streaming")(lambda: (Streaming(), torch.randn(2, 2, 3)))
    outcome = JobRunner(CPU).verify(task("streaming_triton"))
    assert outcome.status == "ok" and outcome.rel_error < 1e-5


def test_a_model_without_a_recurrent_layer_must_not_give_nan():
    fb.register_model("plain")(lambda: (nn.Linear(3, 3), (torch.randn(2, 3),)))
    fb.register_model("broken")(lambda: (nn.Linear(3, 3), (torch.full((2, 3), torch.nan),)))
    fb.register_model("frozen")(lambda: (nn.Linear(3, 3).requires_grad_(False), (torch.randn(2, 3),)))
    assert measure("plain_torch").message.startswith("unchecked") and measure("broken_torch").status == "wrong"
    with pytest.raises(Unsupported, match="no output of the model has a gradient"):
        measure("frozen_torch")


def test_a_bad_function_is_named():
    with pytest.raises(ValueError, match="missing a required argument: 'size'"):
        fb.register_model("mine")(lambda size: None)
    fb.register_model("mine")(lambda: nn.Linear(1, 1))
    with pytest.raises(ValueError, match=r"'mine' must return \(model, inputs\)"):
        measure("mine_torch")


def test_a_creator_may_name_its_own_group():
    def linear(problem):
        layer = nn.Linear(problem.input_size, 2)
        return fb.ModelDef(problem.inputs[:1], layer.parameters(), layer, lambda y: (y.sum(),), torch.autograd.backward)

    fb.register("first", group="mine")(linear)
    fb.register("second", group="mine")(linear)
    rows = fb.run(group="mine", device="cpu", phase="train", rounds=1, nloops=1, seq_len=2, hidden_size=4)
    assert rows["status"].tolist() == ["ok", "ok"] and set(rows["baseline"]) == {"first"}
    assert rows["speedup"].notna().all() and rows["rel_error"].isna().all()
    fb.register("no_gru", group="other", computes="gru")(linear)
    assert measure("no_gru").status == "wrong"
