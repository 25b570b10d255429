"""Baselines for a torch without TorchScript: Python loops whose cell is under torch.compile.

Where torch has no module for a workload, the baseline is a TorchScript loop. Each model here replaces one of those.
"""

from collections.abc import Callable

from fastrnn_bench.models import requirements
from fastrnn_bench.models.building import compiled, loop_model, zoneout_model
from fastrnn_bench.models.definition import ModelDef
from fastrnn_bench.models.loops import layernorm, lstm, single_state
from fastrnn_bench.models.problem import Problem
from fastrnn_bench.models.registry import Creator, contender
from fastrnn_bench.models.workloads import cells
from fastrnn_bench.models.workloads.workload import Workload


def _fallback_baseline(name: str, group: str, workload: Workload, **traits: bool) -> Callable[[Creator], Creator]:
    return contender(name, group, workload, requirements.inductor, replaces=workload.baseline, **traits)


@_fallback_baseline("compile_zoneout", "lstm", cells.LSTM_ZONEOUT, seeded_zoneout=True)
def compile_zoneout(problem: Problem) -> ModelDef:
    """The loop of jit_zoneout, with its cell under torch.compile."""
    layer = lstm.zoneout_layer(compiled(lstm.zoneout_cell))
    return zoneout_model(problem, lambda: layer)


@_fallback_baseline("compile_layernorm", "layernorm", cells.LAYERNORM_LSTM)
def compile_layernorm(problem: Problem) -> ModelDef:
    """The loop of jit_layernorm, with its cell under torch.compile."""
    return _layernorm_lstm(problem, "carried")


@_fallback_baseline("compile_layernorm_output", "layernorm", cells.LAYERNORM_LSTM_OUTPUT)
def compile_layernorm_output(problem: Problem) -> ModelDef:
    """The loop of jit_layernorm_output, with its cell under torch.compile."""
    return _layernorm_lstm(problem, "output")


@_fallback_baseline("compile_layernorm_gates", "layernorm", cells.LAYERNORM_LSTM_GATES)
def compile_layernorm_gates(problem: Problem) -> ModelDef:
    """The loop of jit_layernorm_gates, with its cell under torch.compile."""
    return _layernorm_lstm(problem, None)


@_fallback_baseline("gru_compile_layernorm", "layernorm", cells.LAYERNORM_GRU)
def gru_compile_layernorm(problem: Problem) -> ModelDef:
    """The loop of gru_jit_layernorm, with its cell under torch.compile."""
    return _single_state(problem, single_state.layernorm_gru)


@_fallback_baseline("indrnn_compile", "indrnn", cells.INDRNN)
def indrnn_compile(problem: Problem) -> ModelDef:
    """The loop of indrnn_jit, with its cell under torch.compile."""
    return _single_state(problem, single_state.indrnn)


@_fallback_baseline("indrnn_compile_layernorm", "indrnn", cells.LAYERNORM_INDRNN)
def indrnn_compile_layernorm(problem: Problem) -> ModelDef:
    """The loop of indrnn_jit_layernorm, with its cell under torch.compile."""
    return _single_state(problem, single_state.layernorm_indrnn)


def _layernorm_lstm(problem: Problem, cell_norm: str | None) -> ModelDef:
    layer = layernorm.lstm_layer(compiled(layernorm.lstm_cell(cell_norm)))
    return loop_model(problem, lambda: layer, named=True)


def _single_state(problem: Problem, loop: single_state.Loop) -> ModelDef:
    layer = loop._replace(step=compiled(loop.step)).layer()
    return loop_model(problem, lambda: layer, named=True)
