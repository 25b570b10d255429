"""The groups whose cells have h as their only state: `gru`, `rnn` (Elman's cell) and `indrnn`."""

from functools import partial

from torch import nn

from fastrnn_bench.models.families.group import Group
from fastrnn_bench.models.loops import single_state as loops
from fastrnn_bench.models.workloads.cells import GRU, INDRNN, LAYERNORM_INDRNN, RNN_RELU, RNN_TANH

gru = Group("gru")
gru.torch_module("gru_cudnn", GRU, "nn.GRU: cuDNN on a GPU.", nn.GRU)
gru.best_of_cudnn("gru_cudnn_best", GRU)
gru.scripted("gru_jit", GRU, "A TorchScript loop.", loops.gru.layer(), named=True)
gru.fused("gru_triton", GRU, "fastrnn_kernels.GRU.", "GRU", layout="haste")

rnn = Group("rnn")
rnn.torch_module("rnn_tanh_cudnn", RNN_TANH, "nn.RNN with tanh: cuDNN on a GPU.", partial(nn.RNN, nonlinearity="tanh"))
rnn.best_of_cudnn("rnn_tanh_cudnn_best", RNN_TANH)
rnn.scripted("rnn_tanh_jit", RNN_TANH, "A TorchScript loop with tanh.", loops.rnn_tanh.layer(), named=True)
rnn.fused("rnn_tanh_triton", RNN_TANH, "fastrnn_kernels.RNN with tanh.", "RNN", nonlinearity="tanh")

rnn.torch_module("rnn_relu_cudnn", RNN_RELU, "nn.RNN with relu: cuDNN on a GPU.", partial(nn.RNN, nonlinearity="relu"))
rnn.best_of_cudnn("rnn_relu_cudnn_best", RNN_RELU)
rnn.scripted("rnn_relu_jit", RNN_RELU, "A TorchScript loop with relu.", loops.rnn_relu.layer(), named=True)
rnn.fused("rnn_relu_triton", RNN_RELU, "fastrnn_kernels.RNN with relu.", "RNN", nonlinearity="relu")

indrnn = Group("indrnn")
indrnn.scripted_baseline("indrnn_jit", INDRNN, "A TorchScript loop.", loops.indrnn.layer)
indrnn.fused("indrnn_triton", INDRNN, "fastrnn_kernels.IndRNN.", "IndRNN", layout="haste")

indrnn.scripted_baseline(
    "indrnn_jit_layernorm",
    LAYERNORM_INDRNN,
    "A TorchScript loop, with the input projection normalised.",
    loops.layernorm_indrnn.layer,
)
indrnn.fused(
    "indrnn_triton_layernorm", LAYERNORM_INDRNN, "fastrnn_kernels.LayerNormIndRNN.", "LayerNormIndRNN", layout="haste"
)
