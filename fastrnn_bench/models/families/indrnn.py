"""The `indrnn` group, for which torch has no module."""

from fastrnn_bench.models import requirements
from fastrnn_bench.models.building import fused_model, scripted_model
from fastrnn_bench.models.definition import ModelDef
from fastrnn_bench.models.loops import single_state
from fastrnn_bench.models.problem import Problem
from fastrnn_bench.models.registry import contender, fused_contender
from fastrnn_bench.models.workloads.cells import INDRNN, LAYERNORM_INDRNN


@contender("indrnn_jit", "indrnn", INDRNN, requirements.torchscript)
def indrnn_jit(problem: Problem) -> ModelDef:
    """A TorchScript loop."""
    return scripted_model(problem, single_state.indrnn.layer())


@fused_contender("indrnn_triton", "indrnn", INDRNN, layouts=("haste",))
def indrnn_triton(problem: Problem) -> ModelDef:
    """fastrnn_kernels.IndRNN."""
    return fused_model(problem, "IndRNN")


@contender("indrnn_jit_layernorm", "indrnn", LAYERNORM_INDRNN, requirements.torchscript)
def indrnn_jit_layernorm(problem: Problem) -> ModelDef:
    """A TorchScript loop, with the input projection normalised."""
    return scripted_model(problem, single_state.layernorm_indrnn.layer())


@fused_contender("indrnn_triton_layernorm", "indrnn", LAYERNORM_INDRNN, layouts=("haste",))
def indrnn_triton_layernorm(problem: Problem) -> ModelDef:
    """fastrnn_kernels.LayerNormIndRNN."""
    return fused_model(problem, "LayerNormIndRNN")
