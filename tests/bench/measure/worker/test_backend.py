"""The `backend` column."""

import pytest
import torch

import fastrnn_bench as fb
import fastrnn_kernels as fk
from fastrnn_bench.models import building, registry
from tests.bench.helpers import measure
from tests.kernels.scan_helpers import interpreted_ir


def test_backend_is_what_ran():
    assert measure("cudnn").backend == ("onednn" if torch.backends.mkldnn.is_available() else "torch")
    assert measure("aten").backend == "torch"
    assert measure("jit").backend == "torchscript"
    assert torch.backends.mkldnn.enabled and torch.backends.cudnn.enabled


def test_backend_of_our_module_is_the_route_that_it_took():
    fb.register("ours", group="lstm")(lambda problem: building.module_model(problem, fk.LSTM, engine="torch"))
    outcome = measure("ours")
    assert (outcome.status, outcome.backend) == ("ok", "torch-loop")


@pytest.mark.filterwarnings("error:fastrnn_kernels runs this cell as a Python loop")
def test_observing_a_scan_leaves_it_fused_and_the_next_one_too():
    fb.register_cell("plain")(torch.nn.GRUCell)

    @fb.register("by_function", group="plain")
    def by_function(problem):
        definition = registry.models()["plain_triton"].create(problem=problem)
        return definition._replace(forward=lambda xs, h: fk.scan(definition.forward.cell, xs, h, engine="triton"))

    with interpreted_ir():
        outcomes = [measure(model) for model in ("plain_triton", "by_function", "plain_triton")]
    assert all(outcome.status == "ok" and outcome.backend.startswith("triton") for outcome in outcomes)


def test_our_module_in_a_compiled_model_counts_as_inductor(cheap_compile):
    @fb.register("compiled_ours", group="gru")
    def compiled_ours(problem):
        definition = building.module_model(problem, fk.GRU, engine="torch")
        return definition._replace(forward=building.compiled(definition.forward))

    outcome = measure("compiled_ours")
    assert (outcome.status, outcome.backend) == ("ok", "inductor")
