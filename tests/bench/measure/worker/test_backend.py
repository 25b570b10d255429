"""The `backend` column."""

import torch

import fastrnn_bench as fb
from fastrnn_bench.models import building
from tests.bench.helpers import measure


def test_backend_is_what_ran():
    assert measure("cudnn").backend == ("onednn" if torch.backends.mkldnn.is_available() else "torch")
    assert measure("aten").backend == "torch"
    assert measure("jit").backend == "torchscript"
    assert torch.backends.mkldnn.enabled and torch.backends.cudnn.enabled


def test_backend_of_our_module_comes_from_its_planner(monkeypatch):
    import fastrnn_kernels as fk

    asked = []

    class Explanation:
        backend = "triton-made-up"

    monkeypatch.setattr(
        fk, "explain", lambda *call, **more: asked.append(torch.is_autocast_enabled("cpu")) or Explanation
    )
    fb.register("ours", group="lstm")(
        lambda problem: building.without_vendor_libraries(building.module_model(problem, fk.LSTM))
    )
    outcome = measure("ours", precision="amp-bf16")
    assert (outcome.status, outcome.backend, asked) == ("ok", "triton-made-up", [True])
