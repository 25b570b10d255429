"""The `varlen` group: an LSTM over sequences of different lengths. Every model starts and ends with padded tensors."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from fastrnn_bench.models import requirements
from fastrnn_bench.models.building import fused_model, loop_model, module_model, script
from fastrnn_bench.models.definition import ModelDef
from fastrnn_bench.models.families.group import Group
from fastrnn_bench.models.loops import lstm as loops
from fastrnn_bench.models.problem import Problem
from fastrnn_bench.models.workloads.cells import LSTM_VARLEN

State = tuple[Tensor, Tensor]

_TOO_MANY_NODES = "it would take a node for each operation of each step of each sequence"

group = Group("varlen")


@group.contender("vl_cudnn", LSTM_VARLEN, uncapturable="packing copies the order of the sequences from the host")
def vl_cudnn(problem: Problem) -> ModelDef:
    """nn.LSTM on a packed sequence, including the packing and the padding."""
    lstm, lengths = module_model(problem, nn.LSTM), _lengths(problem)

    def forward(x: Tensor, state: State) -> tuple[Tensor, State]:
        y, state = lstm.forward(pack_padded_sequence(x, lengths, enforce_sorted=False), state)
        return pad_packed_sequence(y, total_length=len(x))[0], state

    return lstm._replace(forward=forward)


@group.contender("vl_py", LSTM_VARLEN, uncapturable=_TOO_MANY_NODES)
def vl_py(problem: Problem) -> ModelDef:
    """A Python loop over one sequence at a time."""
    return _one_at_a_time(problem, loop_model(problem, lambda: loops.layer))


@group.contender("vl_jit", LSTM_VARLEN, requirements.torchscript, uncapturable=_TOO_MANY_NODES)
def vl_jit(problem: Problem) -> ModelDef:
    """The loop of vl_py in TorchScript."""
    return _one_at_a_time(problem, loop_model(problem, lambda: script(loops.layer)))


@group.contender("vl_triton", LSTM_VARLEN, requirements.triton, seeded_zoneout=True)
def vl_triton(problem: Problem) -> ModelDef:
    """fastrnn_kernels.LSTM, given the lengths."""
    lstm = fused_model(problem, "LSTM")
    return lstm._replace(forward=partial(lstm.forward, lengths=_lengths(problem).to(problem.device)))


def _one_at_a_time(problem: Problem, lstm: ModelDef) -> ModelDef:
    lengths = _lengths(problem).tolist()

    def forward(x: Tensor, state: State) -> tuple[Tensor, State]:
        results = []
        for length, sequence, *initial in zip(lengths, *(tensor.split(1, 1) for tensor in (x, *state)), strict=True):
            y, final = lstm.forward(sequence[:length], initial)
            results.append((pad(y, (0, 0, 0, 0, 0, len(x) - length)), *final))
        y, h, c = (torch.cat(parts, dim=1) for parts in zip(*results, strict=True))
        return y, (h, c)

    return lstm._replace(forward=forward)


def _lengths(problem: Problem) -> Tensor:
    assert problem.lengths is not None, "this group's workload has lengths"
    return problem.lengths
