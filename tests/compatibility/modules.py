"""The modules whose weights and pickles are stored, built through the public interface alone."""

from functools import partial

import torch
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

import fastrnn_kernels as fk

T, B, I, H = 3, 2, 3, 4


class UsersGRU(nn.GRU):
    """A user's subclass. Pickles name it, so it keeps its name and its module."""


BUILDERS = {
    "LSTM": partial(fk.LSTM, I, H, 2, bidirectional=True, forget_bias=1.0),
    "LSTM with proj_size": partial(fk.LSTM, I, H, proj_size=2),
    "LSTM with zoneout": partial(fk.LSTM, I, H, batch_first=True, zoneout=0.25, dropconnect=0.1),
    "GRU": partial(fk.GRU, I, H, bias=False),
    "RNN": partial(fk.RNN, I, H, nonlinearity="relu", engine="torch"),
    "IndRNN": partial(fk.IndRNN, I, H),
    "LayerNormLSTM": partial(fk.LayerNormLSTM, I, H),
    "LayerNormLSTM, output": partial(fk.LayerNormLSTM, I, H, cell_norm="output"),
    "LayerNormLSTM, gates": partial(fk.LayerNormLSTM, I, H, cell_norm=None),
    "LayerNormGRU": partial(fk.LayerNormGRU, I, H, eps=1e-2),
    "LayerNormIndRNN": partial(fk.LayerNormIndRNN, I, H),
    "converted LSTM": lambda: fk.convert(nn.LSTM(I, H)),
    "converted GRU": lambda: fk.convert(nn.GRU(I, H, batch_first=True)),
    "converted RNN, inside a model": lambda: fk.convert(nn.Sequential(nn.Linear(I, I), nn.RNN(I, H))),
    "parametrized LSTM": lambda: weight_norm(fk.LSTM(I, H), "weight_hh_l0"),
    "parametrized and converted GRU": lambda: fk.convert(weight_norm(nn.GRU(I, H), "weight_hh_l0")),
    "converted LSTM with an engine": lambda: fk.convert(nn.LSTM(I, H, 2, proj_size=2), engine="torch"),
    "converted subclass": lambda: fk.convert(UsersGRU(I, H)),
    "Scan": lambda: fk.Scan(nn.GRUCell(I, H)),
    "Scan with options": lambda: fk.Scan(nn.RNNCell(I, H), batch_first=True, reverse=True, engine="torch"),
}

# The checkpoints that `export_weights` writes, with the module that each is taken from.
LAYOUTS = {
    "haste": "LayerNormLSTM, output",
    "di-engine": "LayerNormLSTM, gates",
    "di-engine-fused": "LayerNormLSTM, gates",
    "fastrnns": "LayerNormLSTM",
}


def results(module, x):
    """The output, the final states and the input's gradient, in eval mode."""
    x = x.clone().requires_grad_()
    module.eval()
    if isinstance(module, fk.Scan):
        y, state = module(x, x.new_ones(T if module.batch_first else B, H))
    else:
        y, state = module(x)
    (gradient,) = torch.autograd.grad(y.square().sum(), x)
    return [tensor.detach().cpu() for tensor in (y, *(state if isinstance(state, tuple) else [state]), gradient)]
