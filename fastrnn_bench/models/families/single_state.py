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
for kind, workload, loop in ("tanh", RNN_TANH, loops.rnn_tanh), ("relu", RNN_RELU, loops.rnn_relu):
    module = partial(nn.RNN, nonlinearity=kind)
    rnn.torch_module(f"rnn_{kind}_cudnn", workload, f"nn.RNN with {kind}: cuDNN on a GPU.", module)
    rnn.best_of_cudnn(f"rnn_{kind}_cudnn_best", workload)
    rnn.scripted(f"rnn_{kind}_jit", workload, f"A TorchScript loop with {kind}.", loop.layer(), named=True)
    rnn.fused(f"rnn_{kind}_triton", workload, f"fastrnn_kernels.RNN with {kind}.", "RNN", nonlinearity=kind)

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
