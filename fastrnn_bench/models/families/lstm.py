"""The `lstm` group."""

from torch import Tensor, nn

from fastrnn_bench.models import requirements
from fastrnn_bench.models.building import (
    compiled,
    loop_model,
    module_model,
    script,
    without_vendor_libraries,
    zoneout_model,
)
from fastrnn_bench.models.definition import NO_PROJECTION, ModelDef, Unsupported
from fastrnn_bench.models.families.group import Group
from fastrnn_bench.models.loops import lstm as loops
from fastrnn_bench.models.problem import Problem, sequence_model, weights_by_layer
from fastrnn_bench.models.rivals.flashrnn import flashrnn_model
from fastrnn_bench.models.workloads.cells import LSTM, LSTM_DROPOUT, LSTM_FINAL_STATE, LSTM_ZONEOUT

group = Group("lstm")
group.torch_module("cudnn", LSTM, "nn.LSTM: cuDNN on a GPU, oneDNN on most CPUs.", nn.LSTM)
group.best_of_cudnn("cudnn_best", LSTM)


@group.contender("aten", LSTM)
def aten(problem: Problem) -> ModelDef:
    """nn.LSTM with cuDNN and oneDNN switched off."""
    return without_vendor_libraries(module_model(problem, nn.LSTM))


@group.contender("py", LSTM)
def py(problem: Problem) -> ModelDef:
    """A Python loop over the steps."""
    return loop_model(problem, lambda: loops.layer)


group.scripted("jit", LSTM, "The loop of py in TorchScript.", loops.layer)
group.scripted("jit_premul", LSTM, "jit, with one input matmul for all steps.", loops.premul_layer)
group.scripted("jit_premul_bias", LSTM, "jit_premul, with the input's bias added once too.", loops.premul_bias_layer)


@group.contender("jit_simple", LSTM_FINAL_STATE, requirements.torchscript)
def jit_simple(problem: Problem) -> ModelDef:
    """jit, returning only the final state."""
    loop, weights = script(loops.final_state), _unidirectional_weights(problem)
    last_gradient = problem.grad_output[-1]
    model = sequence_model(problem, lambda x, state: loop(x, *state, weights), problem.weights.values())
    return model._replace(backward_setup=lambda state: (state[0][-1], last_gradient))


@group.contender("jit_multilayer", LSTM, requirements.torchscript)
def jit_multilayer(problem: Problem) -> ModelDef:
    """jit, with the loop over layers scripted too."""
    loop, weights = script(loops.all_layers), _unidirectional_weights(problem)
    return sequence_model(problem, lambda x, state: loop(x, *state, weights), problem.weights.values())


@group.contender("compile", LSTM, requirements.inductor)
def compiled_cell(problem: Problem) -> ModelDef:
    """A Python loop over the cell under torch.compile."""
    layer = loops.layer_of(compiled(loops.cell))
    return loop_model(problem, lambda: layer)


group.fused("triton", LSTM, "fastrnn_kernels.LSTM: fused Triton kernels.", "LSTM", layout="haste")

rivals = Group("lstm", on_request=True)
rivals.contender("flashrnn", LSTM, requirements.flashrnn, backend="flashrnn-triton")(flashrnn_model)

# The LSTMs with dropout and zoneout run only on request, to keep the group quick.
regularised = Group("lstm", on_request=True)
regularised.torch_module("cudnn_dropout", LSTM_DROPOUT, "cudnn, with dropout of 0.4 between layers.", nn.LSTM)
regularised.scripted("jit_dropout", LSTM_DROPOUT, "jit, with dropout of 0.4 between layers.", loops.layer)
regularised.fused("triton_dropout", LSTM_DROPOUT, "triton, with dropout of 0.4 between layers.", "LSTM")


@regularised.contender("jit_zoneout", LSTM_ZONEOUT, requirements.torchscript, seeded_zoneout=True)
def jit_zoneout(problem: Problem) -> ModelDef:
    """jit, with zoneout of 0.1."""
    return zoneout_model(problem, lambda: script(loops.zoneout_layer()))


@group.contender("compile_zoneout", LSTM_ZONEOUT, requirements.inductor, replaces="jit_zoneout", seeded_zoneout=True)
def compile_zoneout(problem: Problem) -> ModelDef:
    """The loop of jit_zoneout, with its cell under torch.compile."""
    layer = loops.zoneout_layer(compiled(loops.zoneout_cell))
    return zoneout_model(problem, lambda: layer)


regularised.fused("triton_zoneout", LSTM_ZONEOUT, "triton, with zoneout of 0.1.", "LSTM")


def _unidirectional_weights(problem: Problem) -> list[list[Tensor]]:
    if problem.bidirectional:
        raise Unsupported("does not support --bidirectional")
    if problem.proj_size:
        raise Unsupported(NO_PROJECTION)
    return [list(weights.values()) for weights in weights_by_layer(problem)]
