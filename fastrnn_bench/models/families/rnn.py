"""The `rnn` group: Elman's cell, with tanh and with ReLU."""

from torch import nn

from fastrnn_bench.models import requirements
from fastrnn_bench.models.building import fused_model, module_model, scripted_model
from fastrnn_bench.models.definition import ModelDef
from fastrnn_bench.models.loops import single_state
from fastrnn_bench.models.problem import Problem
from fastrnn_bench.models.registry import contender, fused_contender
from fastrnn_bench.models.workloads.cells import RNN_RELU, RNN_TANH


@contender("rnn_tanh_cudnn", "rnn", RNN_TANH)
def rnn_tanh_cudnn(problem: Problem) -> ModelDef:
    """nn.RNN with tanh: cuDNN on a GPU."""
    return module_model(problem, nn.RNN, nonlinearity="tanh")


@contender("rnn_tanh_jit", "rnn", RNN_TANH, requirements.torchscript)
def rnn_tanh_jit(problem: Problem) -> ModelDef:
    """A TorchScript loop with tanh."""
    return scripted_model(problem, single_state.rnn_tanh.layer())


@fused_contender("rnn_tanh_triton", "rnn", RNN_TANH)
def rnn_tanh_triton(problem: Problem) -> ModelDef:
    """fastrnn_kernels.RNN with tanh."""
    return fused_model(problem, "RNN", nonlinearity="tanh")


@contender("rnn_relu_cudnn", "rnn", RNN_RELU)
def rnn_relu_cudnn(problem: Problem) -> ModelDef:
    """nn.RNN with relu: cuDNN on a GPU."""
    return module_model(problem, nn.RNN, nonlinearity="relu")


@contender("rnn_relu_jit", "rnn", RNN_RELU, requirements.torchscript)
def rnn_relu_jit(problem: Problem) -> ModelDef:
    """A TorchScript loop with relu."""
    return scripted_model(problem, single_state.rnn_relu.layer())


@fused_contender("rnn_relu_triton", "rnn", RNN_RELU)
def rnn_relu_triton(problem: Problem) -> ModelDef:
    """fastrnn_kernels.RNN with relu."""
    return fused_model(problem, "RNN", nonlinearity="relu")
