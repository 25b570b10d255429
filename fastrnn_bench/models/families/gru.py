"""The `gru` group."""

from torch import nn

from fastrnn_bench.models import requirements
from fastrnn_bench.models.building import fused_model, module_model, scripted_model
from fastrnn_bench.models.definition import ModelDef
from fastrnn_bench.models.loops import single_state
from fastrnn_bench.models.problem import Problem
from fastrnn_bench.models.registry import contender, fused_contender
from fastrnn_bench.models.workloads.cells import GRU


@contender("gru_cudnn", "gru", GRU)
def gru_cudnn(problem: Problem) -> ModelDef:
    """nn.GRU: cuDNN on a GPU."""
    return module_model(problem, nn.GRU)


@contender("gru_jit", "gru", GRU, requirements.torchscript)
def gru_jit(problem: Problem) -> ModelDef:
    """A TorchScript loop."""
    return scripted_model(problem, single_state.gru.layer())


@fused_contender("gru_triton", "gru", GRU, layouts=("haste",))
def gru_triton(problem: Problem) -> ModelDef:
    """fastrnn_kernels.GRU."""
    return fused_model(problem, "GRU")
