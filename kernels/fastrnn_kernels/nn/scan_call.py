"""Checks the arguments of a scan, and runs a cell as the Python loop that defines the scan's results."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from ..compiler.frontend import padding, trees
from .call import read_lengths, read_resets


class ScanCall(NamedTuple):
    """The leaves of the input and of the state, with time first."""

    sequences: list[Tensor]  # [T, B, ...]
    states: list[Tensor]  # [B, ...]
    lengths: Tensor | None  # [B] int64
    resets: Tensor | None  # [T, B] bool
    reverse: bool


def read_scan_call(xs: Any, state: Any, lengths: Any, resets: Any, reverse: bool, batch_first: bool) -> ScanCall:
    if isinstance(xs, PackedSequence):
        raise TypeError("scan takes no PackedSequence. Pass the padded tensor and its lengths")
    sequences, states = _tensors_in(xs, "xs"), _tensors_in(state, "the state")
    first = sequences[0]
    for x in sequences:
        if x.dim() < 2 or x.shape[:2] != first.shape[:2]:
            shapes, axes = [list(x.shape) for x in sequences], "B, T" if batch_first else "T, B"
            raise ValueError(f"scan: every tensor in xs must be [{axes}, ...] with the same {axes}, got {shapes}")
    if resets is not None:
        resets = read_resets(resets, first.shape[:2], first)
    if batch_first:
        sequences = [x.transpose(0, 1) for x in sequences]
        resets = None if resets is None else resets.t()
    T, B = sequences[0].shape[:2]
    if T == 0:
        raise RuntimeError("scan: Expected sequence length to be larger than 0")
    for tensor in states:
        if tensor.dim() == 0 or tensor.shape[0] != B:
            raise ValueError(f"scan: a state must start with the batch of {B}, got shape {list(tensor.shape)}")
    for tensor in (*sequences, *states):
        if tensor.device != first.device:
            raise RuntimeError(f"scan: xs and the state must be on one device, got {first.device} and {tensor.device}")
    if lengths is not None:
        lengths = read_lengths(lengths, sequences[0], batched=True)
        sequences = padding.fill(sequences, padding.active_steps(lengths, T))
    return ScanCall(sequences, states, lengths, resets, reverse)


def run_loop(cell: Callable[..., Any], nesting: Any, call: ScanCall) -> tuple[Any, list[Tensor]]:
    """The outputs, nested as the cell nests them, and the leaves of the last state."""
    sequences, states, lengths, resets, reverse = call
    T = sequences[0].shape[0]
    rows = [x.unbind() for x in sequences]
    active = None if lengths is None else padding.active_steps(lengths, T)
    steps = []
    if lengths is not None:
        fillers = _first_steps(call, lengths)
    for t in reversed(range(T)) if reverse else range(T):
        entering = states if resets is None else [padding.zero(state, ~resets[t]) for state in states]
        given = [*(row[t] for row in rows), *entering]
        if active is not None:
            given = [
                torch.where(padding.aligned(active[t], x), x, y.to(x.dtype))
                for x, y in zip(given, fillers, strict=True)
            ]
        output, new_states = trees.call_cell(cell, nesting, given)
        states = new_states if active is None else _select(active[t], new_states, states)
        steps.append(trees.leaves(output))
    ys = [torch.stack(leaves[::-1] if reverse else leaves) for leaves in zip(*steps, strict=True)]
    return trees.with_leaves(output, ys if active is None else [padding.zero(y, active) for y in ys]), states


def _first_steps(call: ScanCall, lengths: Tensor) -> list[Tensor]:
    """The input and the state of each sequence's first step, or of another's if it is empty. A row repeats that step
    where it is padded. On any other values the cell may give NaN, and 0 * NaN would reach the weights' gradients."""
    rows = torch.where(lengths > 0, torch.arange(len(lengths), device=lengths.device), lengths.argmax())
    times = (lengths[rows] - 1).clamp(0, len(call.sequences[0]) - 1) if call.reverse else torch.zeros_like(rows)
    states = [state.detach()[rows] for state in call.states]
    if call.resets is not None:
        states = [padding.zero(state, ~call.resets[times, rows]) for state in states]
    return [*(x.detach()[times, rows] for x in call.sequences), *states]


def _select(active: Tensor, new_states: Sequence[Tensor], states: Sequence[Tensor]) -> list[Tensor]:
    pairs = zip(new_states, states, strict=True)
    return [torch.where(padding.aligned(active, old), new, old.to(new.dtype)) for new, old in pairs]


def _tensors_in(tree: Any, name: str) -> list[Tensor]:
    leaves = trees.leaves(tree)
    if not leaves or not all(isinstance(leaf, Tensor) for leaf in leaves):
        raise TypeError(f"scan: {name} must be a tensor, or a tuple or dict of tensors, got {trees.outline(tree)}")
    return leaves
