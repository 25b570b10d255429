"""The `layernorm` group: three forms of the layer-norm LSTM, and the layer-norm GRU. torch has no module for them."""

from functools import partial

from torch import Tensor, nn

from fastrnn_bench.models import requirements
from fastrnn_bench.models.building import loop_model, module_model, script
from fastrnn_bench.models.definition import ModelDef, Unsupported
from fastrnn_bench.models.families.group import Group
from fastrnn_bench.models.loops.layernorm import NormCost, decomposed_norm, lstm_layer
from fastrnn_bench.models.loops.single_state import layernorm_gru
from fastrnn_bench.models.problem import Problem
from fastrnn_bench.models.workloads import cells
from fastrnn_bench.models.workloads.workload import Workload

group = Group("layernorm")


def _add_form(suffix: str, workload: Workload, cell_norm: str | None, project: str, about: str) -> None:
    """The models of one project's layer-norm LSTM."""
    summary = f"{project}'s form in TorchScript: {about}."
    group.scripted_baseline(f"jit_{suffix}", workload, summary, partial(lstm_layer, cell_norm))
    summary = f"fastrnn_kernels.LayerNormLSTM in {project}'s form."
    group.fused(f"triton_{suffix}", workload, summary, "LayerNormLSTM", layout=project.lower(), cell_norm=cell_norm)


_add_form("layernorm", cells.LAYERNORM_LSTM, "carried", "fastrnns", "both projections and the carried c are normalised")
_add_form(
    "layernorm_output",
    cells.LAYERNORM_LSTM_OUTPUT,
    "output",
    "Haste",
    "c is normalised for computing h, but carried unnormalised",
)
_add_form("layernorm_gates", cells.LAYERNORM_LSTM_GATES, None, "DI-engine", "only the two projections are normalised")

group.scripted_baseline(
    "gru_jit_layernorm", cells.LAYERNORM_GRU, "The layer-norm GRU in TorchScript.", layernorm_gru.layer
)
group.fused(
    "gru_triton_layernorm", cells.LAYERNORM_GRU, "fastrnn_kernels.LayerNormGRU.", "LayerNormGRU", layout="haste"
)


@group.contender("jit_layernorm_decom", cells.LAYERNORM_LSTM_NO_EPS, requirements.torchscript)
def jit_layernorm_decom(problem: Problem) -> ModelDef:
    """jit_layernorm, with each norm written in basic operators, and without eps."""
    if problem.hidden_size == 1:
        raise Unsupported("without eps, the norm of a single unit is 0/0")
    return loop_model(problem, lambda: script(lstm_layer("carried", decomposed_norm)), named=True)


@group.contender("cudnn_layernorm", cells.LAYERNORM_LOWER_BOUND)
def cudnn_layernorm(problem: Problem) -> ModelDef:
    """A lower bound for the cost: nn.LSTM, and then three norms for each step."""
    lstm, norms = module_model(problem, nn.LSTM), NormCost(problem.inputs[1][1])

    def forward(x: Tensor, state: tuple[Tensor, Tensor]) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        y, (h, c) = lstm.forward(x, state)
        norms(c, len(x))
        return y, (h, c)

    return lstm._replace(forward=forward, backward=None)
