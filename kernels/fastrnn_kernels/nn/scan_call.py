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
    engine: str


def read_scan_call(
    xs: Any, state: Any, lengths: Any, resets: Any, reverse: bool, engine: str, batch_first: bool
) -> ScanCall:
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
        padded = padding.Padding(lengths, T, reverse) if B else None
        sequences = [padded.fill(x) for x in sequences] if padded else sequences
    return ScanCall(sequences, states, lengths, resets, reverse, engine)


def run_loop(cell: Callable[..., Any], nesting: Any, call: ScanCall) -> tuple[Any, list[Tensor]]:
    """The outputs, nested as the cell nests them, and the leaves of the last state."""
    sequences, states, lengths, resets, reverse, _ = call
    T = sequences[0].shape[0]
    rows = [x.unbind() for x in sequences]
    active, steps = None, []
    if lengths is not None and len(lengths):
        padded = padding.Padding(lengths, T, reverse)
        active, fillers = padded.active, [padded.first_state(state, resets) for state in states]
    for t in reversed(range(T)) if reverse else range(T):
        entering = states if resets is None else [padding.zero(state, ~resets[t]) for state in states]
        if active is not None:
            entering = _select(active[t], entering, fillers)
        given = [*(row[t] for row in rows), *entering]
        output, new_states = trees.call_cell(cell, nesting, given)
        states = new_states if active is None else _select(active[t], new_states, states)
        steps.append(trees.leaves(output))
    ys = [torch.stack(leaves[::-1] if reverse else leaves) for leaves in zip(*steps, strict=True)]
    return trees.with_leaves(output, ys if active is None else [padding.zero(y, active) for y in ys]), states


def _select(active: Tensor, new_states: Sequence[Tensor], states: Sequence[Tensor]) -> list[Tensor]:
    pairs = zip(new_states, states, strict=True)
    return [torch.where(padding.aligned(active, old), new, old.to(new.dtype)) for new, old in pairs]


def _tensors_in(tree: Any, name: str) -> list[Tensor]:
    leaves = trees.leaves(tree)
    if not leaves or not all(isinstance(leaf, Tensor) for leaf in leaves):
        raise TypeError(f"scan: {name} must be a tensor, or a tuple or dict of tensors, got {trees.outline(tree)}")
    return leaves
