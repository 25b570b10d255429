"""The recurrent workloads, each defined by the formula of one step. Gates are in torch's order."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import linear

from fastrnn_bench.models.case import Case
from fastrnn_bench.models.definition import ModelDef
from fastrnn_bench.models.problem import Problem
from fastrnn_bench.models.workloads.recurrence import Cell, States, Weights, length_range

EPS = 1e-5
DROPOUT = 0.4  # fastrnns's rate
ZONEOUT = 0.1

_GAINS = ("gain_ih", "gain_hh")


def _normalised(v: Tensor, eps: float) -> Tensor:
    centred = v - v.mean(-1, keepdim=True)
    return centred / (centred.square().mean(-1, keepdim=True) + eps).sqrt()


def _projection(w: Weights, source: str, v: Tensor, eps: float = EPS) -> Tensor:
    """The projection of the input (`source` "ih") or of the state ("hh"). It is normalised if it has a gain."""
    weight, bias, gain = w[f"weight_{source}"], w[f"bias_{source}"], w.get(f"gain_{source}")
    if weight.dim() == 1:
        return weight * v + bias
    return linear(v, weight, bias) if gain is None else gain * _normalised(linear(v, weight), eps) + bias


def _lstm(w: Weights, x: Tensor, h: Tensor, c: Tensor, carried: bool = False, eps: float = EPS) -> States:
    i, f, g, o = (_projection(w, "ih", x, eps) + _projection(w, "hh", h, eps)).chunk(4, dim=1)
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    c_out = w["gain_c"] * _normalised(c, eps) + w["bias_c"] if "gain_c" in w else c
    h = o.sigmoid() * c_out.tanh()
    return linear(h, w["weight_hr"]) if "weight_hr" in w else h, c_out if carried else c


def _gru(w: Weights, x: Tensor, h: Tensor) -> States:
    wx_r, wx_z, wx_n = _projection(w, "ih", x).chunk(3, dim=1)
    rh_r, rh_z, rh_n = _projection(w, "hh", h).chunk(3, dim=1)
    r, z = (wx_r + rh_r).sigmoid(), (wx_z + rh_z).sigmoid()
    return (z * h + (1 - z) * (wx_n + r * rh_n).tanh(),)


def _elman(w: Weights, x: Tensor, h: Tensor, activate: Callable[[Tensor], Tensor] = torch.tanh) -> States:
    return (activate(_projection(w, "ih", x) + _projection(w, "hh", h)),)


def _relu_across_kink(problem: Problem, margin: float) -> list[Callable[[Problem], ModelDef]]:
    def relu(a: Tensor) -> Tensor:
        value = a.detach()
        near = value.abs() < margin * value.square().mean().sqrt()
        return value.relu() + ((value > 0) ^ near) * (a - value)

    return [Cell(partial(_elman, activate=relu)).reference]


def _lstm_cell(*norm_weights: str, carried: bool = False, eps: float = EPS) -> Cell:
    step = partial(_lstm, carried=carried, eps=eps)
    return Cell(step, gates=4, states=("h", "c"), norm_weights=norm_weights, can_project=not norm_weights)


def _final_state_reference(problem: Problem) -> ModelDef:
    full = _lstm_cell().reference(problem)
    return full._replace(
        forward=lambda *inputs: full.forward(*inputs)[1],
        backward_setup=lambda state: (state[0][-1], problem.grad_output[-1, :, : state[0].shape[-1]]),
    )


def _problem_with_lengths(case: Case) -> Problem:
    generator = torch.Generator().manual_seed(case.seed)
    lengths = torch.randint(*length_range(case.seq_len), (case.batch,), generator=generator)
    return replace(LSTM.make_problem(case), lengths=lengths)


LSTM = _lstm_cell().workload("lstm", "cudnn")
# It returns only the final state, and only the top layer's final h receives an output gradient.
LSTM_FINAL_STATE = replace(
    LSTM,
    name="lstm_final_state",
    outputs=("h", "c"),
    reference=_final_state_reference,
    caveat="keeps no output sequence",
)
LSTM_DROPOUT = replace(
    LSTM,
    name="lstm_dropout",
    make_problem=lambda case: replace(LSTM.make_problem(case), dropout=DROPOUT if case.layers > 1 else 0.0),
    baseline="cudnn_dropout",
    caveat="drops nothing at one layer",
    caveat_holds=lambda case: case.layers == 1,
)
LSTM_ZONEOUT = replace(
    LSTM,
    name="lstm_zoneout",
    make_problem=lambda case: replace(LSTM.make_problem(case), zoneout=ZONEOUT),
    baseline="jit_zoneout",
)
# For a creator in a group of its own. It may use the LSTM's tensors, or only the sizes.
UNCHECKED = replace(LSTM, name="unchecked", reference=None)
LSTM_VARLEN = replace(LSTM, name="lstm_varlen", make_problem=_problem_with_lengths, baseline="vl_cudnn")

_ALL_NORMS = (*_GAINS, "gain_c", "bias_c")
LAYERNORM_LSTM = _lstm_cell(*_ALL_NORMS, carried=True).workload("layernorm_lstm", "jit_layernorm")
LAYERNORM_LSTM_NO_EPS = _lstm_cell(*_ALL_NORMS, carried=True, eps=0).workload("layernorm_lstm_no_eps", "jit_layernorm")
LAYERNORM_LSTM_OUTPUT = _lstm_cell(*_ALL_NORMS).workload("layernorm_lstm_output", "jit_layernorm_output")
LAYERNORM_LSTM_GATES = _lstm_cell(*_GAINS).workload("layernorm_lstm_gates", "jit_layernorm_gates")
LAYERNORM_LOWER_BOUND = replace(
    LSTM, name="layernorm_floor", caveat="runs a plain LSTM, with unused norms beside it and no backward pass"
)

GRU = Cell(_gru, gates=3).workload("gru", "gru_cudnn")
LAYERNORM_GRU = Cell(_gru, gates=3, norm_weights=_GAINS).workload("layernorm_gru", "gru_jit_layernorm")

RNN_TANH = Cell(_elman).workload("rnn_tanh", "rnn_tanh_cudnn")
RNN_RELU = Cell(partial(_elman, activate=torch.relu)).workload(
    "rnn_relu", "rnn_relu_cudnn", across_thresholds=_relu_across_kink
)

INDRNN = Cell(_elman, diagonal=True).workload("indrnn", "indrnn_jit")
LAYERNORM_INDRNN = Cell(_elman, diagonal=True, norm_weights=("gain_ih",)).workload(
    "layernorm_indrnn", "indrnn_jit_layernorm"
)
