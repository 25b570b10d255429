"""LSTMs with dropout and zoneout. They belong to the `lstm` group, but run only on request, to keep it quick."""

from torch import nn

from fastrnn_bench.models import requirements
from fastrnn_bench.models.building import fused_model, loop_model, module_model, script, zoneout_model
from fastrnn_bench.models.definition import ModelDef
from fastrnn_bench.models.loops import lstm as loops
from fastrnn_bench.models.problem import Problem
from fastrnn_bench.models.registry import contender, fused_contender
from fastrnn_bench.models.workloads.cells import LSTM_DROPOUT, LSTM_ZONEOUT


@contender("cudnn_dropout", "lstm", LSTM_DROPOUT, on_request=True)
def cudnn_dropout(problem: Problem) -> ModelDef:
    """cudnn, with dropout of 0.4 between layers."""
    return module_model(problem, nn.LSTM)


@contender("jit_dropout", "lstm", LSTM_DROPOUT, requirements.torchscript, on_request=True)
def jit_dropout(problem: Problem) -> ModelDef:
    """jit, with dropout of 0.4 between layers."""
    return loop_model(problem, lambda: script(loops.layer))


@fused_contender("triton_dropout", "lstm", LSTM_DROPOUT, on_request=True)
def triton_dropout(problem: Problem) -> ModelDef:
    """triton, with dropout of 0.4 between layers."""
    return fused_model(problem, "LSTM")


@contender("jit_zoneout", "lstm", LSTM_ZONEOUT, requirements.torchscript, on_request=True, seeded_zoneout=True)
def jit_zoneout(problem: Problem) -> ModelDef:
    """jit, with zoneout of 0.1."""
    return zoneout_model(problem, lambda: script(loops.zoneout_layer()))


@fused_contender("triton_zoneout", "lstm", LSTM_ZONEOUT, on_request=True)
def triton_zoneout(problem: Problem) -> ModelDef:
    """triton, with zoneout of 0.1."""
    return fused_model(problem, "LSTM")
