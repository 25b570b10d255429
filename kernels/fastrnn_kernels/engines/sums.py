"""The gradients of the biases and gains. The backward loop sums them over time, and this over the batch.

torch would take three operations to sum, cast and split them, which cost the host more than one launch does.
"""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from .._triton import jit, tl
from ..layer import Weights
from . import compiled
from .spec import Recurrence, Spec, Tiling
from .step import Parameters
from .stepwise import STEPWISE
from .tile import load, locate, own_units


def sum_over_batch(recurrence: Recurrence, sums: Tensor, weights: Weights, needed: Weights) -> Parameters:
    """[B, Recurrence.sums * H] -> the gradients that are needed, and None for the rest."""
    wanted = zip(Parameters.of(weights), Parameters.of(needed), strict=True)
    totals, S = Parameters._make([torch.empty_like(like) if need else None for like, need in wanted]), _spec(recurrence)
    if any(total is not None for total in totals):
        compiled.start(sum_rows, (S.tiles, S.sums, 1), (((sums,), totals),), (sums.shape[0],), (), S)
    return totals


@functools.cache
def _spec(recurrence: Recurrence) -> Spec:
    return Spec(recurrence, Tiling(engine=STEPWISE, BB=128, BH=16, warps=4))  # any engine whose programs never meet


@jit(do_not_specialize=["B"])
def sum_rows(sides, B, S: tl.constexpr):
    """The grid's second axis goes along a row's H-wide blocks."""
    sums, totals = sides[0][0][0], sides[0][1]
    block = tl.program_id(1)
    rows = locate(0, B, S).zero
    for group in range(tl.cdiv(B, S.BB)):
        rows += load(sums + block * S.H, 0, locate(group, B, S), S.sums * S.H)
    total, gates = tl.sum(rows, 0, keep_dims=True), (2 + S.norms_q) * S.G
    _deliver(totals.bias_ih, total, block, S.G, S)
    _deliver(totals.bias_hh, total, block - S.G, S.G, S)
    _deliver(totals.gain_hh, total, block - 2 * S.G, S.G, S)
    _deliver(totals.gain_c, total, block - gates, 1, S)
    _deliver(totals.bias_c, total, block - gates - 1, 1, S)


@jit
def _deliver(vector, total, block, BLOCKS: tl.constexpr, S: tl.constexpr):
    """Stores the total as this block of the vector, if the vector has such a block."""
    if vector is not None:
        units = own_units(S)
        tl.store(vector + block * S.H + units, total, (units < S.H) & (block >= 0) & (block < BLOCKS))
