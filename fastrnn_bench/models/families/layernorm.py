"""The `layernorm` group: three forms of the layer-norm LSTM, and the layer-norm GRU. torch has no module for them."""

from torch import Tensor, nn

from fastrnn_bench.models import requirements
from fastrnn_bench.models.building import fused_model, module_model, scripted_model
from fastrnn_bench.models.definition import ModelDef, Unsupported
from fastrnn_bench.models.loops import single_state
from fastrnn_bench.models.loops.layernorm import NormCost, decomposed_norm, lstm_cell, lstm_layer
from fastrnn_bench.models.problem import Problem
from fastrnn_bench.models.registry import contender, fused_contender
from fastrnn_bench.models.workloads.cells import (
    LAYERNORM_GRU,
    LAYERNORM_LOWER_BOUND,
    LAYERNORM_LSTM,
    LAYERNORM_LSTM_GATES,
    LAYERNORM_LSTM_NO_EPS,
    LAYERNORM_LSTM_OUTPUT,
)


@contender("jit_layernorm", "layernorm", LAYERNORM_LSTM, requirements.torchscript)
def jit_layernorm(problem: Problem) -> ModelDef:
    """fastrnns's form in TorchScript: both projections and the carried c are normalised."""
    return scripted_model(problem, lstm_layer(lstm_cell("carried")))


@contender("jit_layernorm_decom", "layernorm", LAYERNORM_LSTM_NO_EPS, requirements.torchscript)
def jit_layernorm_decom(problem: Problem) -> ModelDef:
    """jit_layernorm, with each norm written in basic operators, and without eps."""
    if problem.hidden_size == 1:
        raise Unsupported("without eps, the norm of a single unit is 0/0")
    return scripted_model(problem, lstm_layer(lstm_cell("carried", decomposed_norm)))


@fused_contender("triton_layernorm", "layernorm", LAYERNORM_LSTM, layouts=("fastrnns",))
def triton_layernorm(problem: Problem) -> ModelDef:
    """fastrnn_kernels.LayerNormLSTM in fastrnns's form."""
    return fused_model(problem, "LayerNormLSTM", cell_norm="carried")


@contender("jit_layernorm_output", "layernorm", LAYERNORM_LSTM_OUTPUT, requirements.torchscript)
def jit_layernorm_output(problem: Problem) -> ModelDef:
    """Haste's form in TorchScript: c is normalised for computing h, but carried unnormalised."""
    return scripted_model(problem, lstm_layer(lstm_cell("output")))


@fused_contender("triton_layernorm_output", "layernorm", LAYERNORM_LSTM_OUTPUT, layouts=("haste",))
def triton_layernorm_output(problem: Problem) -> ModelDef:
    """fastrnn_kernels.LayerNormLSTM in Haste's form."""
    return fused_model(problem, "LayerNormLSTM", cell_norm="output")


@contender("jit_layernorm_gates", "layernorm", LAYERNORM_LSTM_GATES, requirements.torchscript)
def jit_layernorm_gates(problem: Problem) -> ModelDef:
    """DI-engine's form in TorchScript: only the two projections are normalised."""
    return scripted_model(problem, lstm_layer(lstm_cell(None)))


@fused_contender("triton_layernorm_gates", "layernorm", LAYERNORM_LSTM_GATES, layouts=("di-engine",))
def triton_layernorm_gates(problem: Problem) -> ModelDef:
    """fastrnn_kernels.LayerNormLSTM in DI-engine's form."""
    return fused_model(problem, "LayerNormLSTM", cell_norm=None)


@contender("gru_jit_layernorm", "layernorm", LAYERNORM_GRU, requirements.torchscript)
def gru_jit_layernorm(problem: Problem) -> ModelDef:
    """The layer-norm GRU in TorchScript."""
    return scripted_model(problem, single_state.layernorm_gru.layer())


@fused_contender("gru_triton_layernorm", "layernorm", LAYERNORM_GRU, layouts=("haste",))
def gru_triton_layernorm(problem: Problem) -> ModelDef:
    """fastrnn_kernels.LayerNormGRU."""
    return fused_model(problem, "LayerNormGRU")


@contender("cudnn_layernorm", "layernorm", LAYERNORM_LOWER_BOUND)
def cudnn_layernorm(problem: Problem) -> ModelDef:
    """A lower bound for the cost: nn.LSTM, and then three norms for each step."""
    lstm, norms = module_model(problem, nn.LSTM), NormCost(problem.inputs[1][1])

    def forward(x: Tensor, state: tuple[Tensor, Tensor]) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        y, (h, c) = lstm.forward(x, state)
        norms(c, len(x))
        return y, (h, c)

    return lstm._replace(forward=forward, backward=None)
