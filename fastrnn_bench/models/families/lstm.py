"""The `lstm` group."""

import torch
from torch import Tensor, nn

from fastrnn_bench.models import requirements
from fastrnn_bench.models.building import (
    compiled,
    fused_model,
    loop_model,
    module_model,
    script,
    without_vendor_libraries,
)
from fastrnn_bench.models.definition import NO_PROJECTION, ModelDef, Unsupported
from fastrnn_bench.models.loops import lstm as loops
from fastrnn_bench.models.problem import Problem, sequence_model, weights_by_layer
from fastrnn_bench.models.registry import contender, fused_contender
from fastrnn_bench.models.workloads.cells import LSTM, LSTM_FINAL_STATE


@contender("cudnn", "lstm", LSTM)
def cudnn(problem: Problem) -> ModelDef:
    """nn.LSTM: cuDNN on a GPU, oneDNN on most CPUs."""
    return module_model(problem, nn.LSTM)


@contender("aten", "lstm", LSTM)
def aten(problem: Problem) -> ModelDef:
    """nn.LSTM with cuDNN and oneDNN switched off."""
    return without_vendor_libraries(module_model(problem, nn.LSTM))


@contender("py", "lstm", LSTM)
def py(problem: Problem) -> ModelDef:
    """A Python loop over the steps."""
    return loop_model(problem, lambda: loops.layer)


@contender("jit", "lstm", LSTM, requirements.torchscript)
def jit(problem: Problem) -> ModelDef:
    """The loop of py in TorchScript."""
    return loop_model(problem, lambda: script(loops.layer))


@contender("jit_premul", "lstm", LSTM, requirements.torchscript)
def jit_premul(problem: Problem) -> ModelDef:
    """jit, with one input matmul for all steps."""
    return loop_model(problem, lambda: script(loops.premul_layer))


@contender("jit_premul_bias", "lstm", LSTM, requirements.torchscript)
def jit_premul_bias(problem: Problem) -> ModelDef:
    """jit_premul, with the input's bias added once too."""
    return loop_model(problem, lambda: script(loops.premul_bias_layer))


@contender("jit_simple", "lstm", LSTM_FINAL_STATE, requirements.torchscript)
def jit_simple(problem: Problem) -> ModelDef:
    """jit, returning only the final state."""
    loop, weights = script(loops.final_state), _unidirectional_weights(problem)
    last_gradient = problem.grad_output[-1]
    return ModelDef(
        inputs=problem.inputs,
        params=problem.weights.values(),
        forward=lambda x, state: loop(x, *state, weights),
        backward_setup=lambda state: (state[0][-1], last_gradient),
        backward=torch.autograd.backward,
    )


@contender("jit_multilayer", "lstm", LSTM, requirements.torchscript)
def jit_multilayer(problem: Problem) -> ModelDef:
    """jit, with the loop over layers scripted too."""
    loop, weights = script(loops.all_layers), _unidirectional_weights(problem)
    return sequence_model(problem, lambda x, state: loop(x, *state, weights), problem.weights.values())


@contender("compile", "lstm", LSTM, requirements.inductor)
def compiled_cell(problem: Problem) -> ModelDef:
    """A Python loop over the cell under torch.compile."""
    cell = compiled(loops.cell)

    def layer(x: Tensor, h: Tensor, c: Tensor, *weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        y = []
        for x_t in x.unbind(0):
            h, c = cell(x_t, h, c, *weights)
            y.append(h)
        return torch.stack(y), h, c

    return loop_model(problem, lambda: layer)


@fused_contender("triton", "lstm", LSTM, layouts=("haste",))
def triton(problem: Problem) -> ModelDef:
    """fastrnn_kernels.LSTM: fused Triton kernels."""
    return fused_model(problem, "LSTM")


def _unidirectional_weights(problem: Problem) -> list[list[Tensor]]:
    if problem.bidirectional:
        raise Unsupported("does not support --bidirectional")
    if problem.proj_size:
        raise Unsupported(NO_PROJECTION)
    return [list(weights.values()) for weights in weights_by_layer(problem)]
