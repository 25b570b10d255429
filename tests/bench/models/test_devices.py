"""What runs on each kind of card, and the precision that its rows are labelled with. The cards are stand-ins."""

from types import SimpleNamespace

import pytest
import torch

from fastrnn_bench.measure.manager.skips import skip_reply
from fastrnn_bench.measure.own_model.layers import precision
from fastrnn_bench.measure.planning.options import Options
from fastrnn_bench.measure.planning.plan import make_plan
from fastrnn_bench.models import registry, requirements
from tests.bench.helpers import task

GPU = torch.device("cuda", 0)
CARDS = {"T4": ((7, 5), None), "A100": ((8, 0), None), "MI300X": ((9, 4), "7.0")}  # capability, and ROCm's version


@pytest.fixture(params=CARDS)
def card(request, monkeypatch):
    capability, rocm = CARDS[request.param]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.version, "hip", rocm)
    monkeypatch.setattr(requirements, "_toolchain", lambda *compiler: None)
    monkeypatch.delenv("NVIDIA_TF32_OVERRIDE", raising=False)
    return request.param


def skip_message(model, **changes):
    reply = skip_reply(task(model, **changes), GPU)
    return reply.outcome.message if reply else ""


def test_our_models_are_skipped_where_they_would_time_the_fallback(card):
    expected = "" if card == "A100" else "needs an NVIDIA GPU of compute capability 8.0 or more"
    assert {skip_message(name) for name in registry.models() if "triton" in name} == {expected}
    assert skip_message("cudnn") == skip_message("compile") == ""


@pytest.mark.parametrize("override", ["", "0"])
def test_only_what_runs_in_tf32_is_labelled_tf32(card, override, monkeypatch):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", override)
    expected = "tf32" if card == "A100" and not override else "fp32"
    assert {planned.case.precision for planned in make_plan(Options(), None).tasks} == {expected}
    assert ("TF32" in skip_message("cudnn", precision="tf32")) == (expected == "fp32")
    monkeypatch.setattr(torch.backends.cudnn.rnn, "fp32_precision", "tf32")
    assert precision(SimpleNamespace(dtype=torch.float32, device=GPU), None) == expected
