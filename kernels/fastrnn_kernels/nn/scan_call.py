"""Checks the arguments of a scan, and runs a cell as the Python loop that defines the scan's results."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from .. import _compat
from ..compiler.frontend import padding, trees
from . import route
from .call import read_lengths, read_resets
from .idle_rows import guard_idle_rows

Results = tuple[Any, list[Tensor]]  # the outputs, nested as the cell nests them, and the leaves of the last state


class ScanCall(NamedTuple):
    """The leaves of the input and of the state, with time first. With `lengths` or `resets`, the batch comes next."""

    sequences: list[Tensor]  # [T, ...]. A call without an input has one, which only counts the steps
    states: list[Tensor]
    lengths: Tensor | None  # [B] int64
    resets: Tensor | None  # [T, B] bool
    reverse: bool
    engine: str

    @property
    def is_masked(self) -> bool:
        return self.lengths is not None or self.resets is not None

    @property
    def is_dense(self) -> bool:
        """A sparse or nested tensor may have no strides, nor even a shape."""
        return not [x for x in self.sequences + self.states if x.layout is not torch.strided or x.is_nested]


def read_scan_call(
    xs: Any, state: Any, lengths: Any, resets: Any, reverse: bool, engine: str, batch_first: bool, steps: int | None
) -> tuple[trees.Nesting, ScanCall]:
    """How (input, state) is nested, and the call."""
    route.check_engine(engine, route.SCAN_ENGINES)
    if isinstance(xs, PackedSequence):
        raise TypeError("scan takes no PackedSequence. Pass the padded tensor and its lengths")
    if state is None and resets is not None:
        raise ValueError("scan: resets zero the state that is passed to scan, and this call has none")
    is_masked = lengths is not None or resets is not None
    states, state_nesting = ([], trees.nesting_of(None)) if state is None else _tensors_in(state, "the state")
    if xs is None:
        sequences, nesting = [_clock(steps, states, is_masked, batch_first)], trees.NO_INPUT
    else:
        sequences, nesting = _tensors_in(xs, "xs")
    first, shared = sequences[0], 2 if is_masked or batch_first else 1
    for x in sequences:
        if x.ndim < shared or (x is not first and x.shape[:shared] != first.shape[:shared]):
            shapes, axes = [list(x.shape) for x in sequences], "B, T" if batch_first else "T, B" if is_masked else "T"
            raise ValueError(f"scan: every tensor in xs must be [{axes}, ...] with the same {axes}, got {shapes}")
    if resets is not None:
        resets = read_resets(resets, first.shape[:2], first)
    if batch_first:
        sequences = [x.transpose(0, 1) for x in sequences]
        resets = None if resets is None else resets.t()
    T = sequences[0].shape[0]
    if steps is not None and steps != T:
        raise ValueError(f"scan: steps is {steps}, but xs has {T}")
    for tensor in states if is_masked else ():
        if tensor.shape[:1] != sequences[0].shape[1:2]:
            raise ValueError(
                f"scan: with lengths or resets, a state must start with the batch of {sequences[0].shape[1]}, "
                f"got shape {list(tensor.shape)}"
            )
    device = first.device
    for tensor in sequences[1:] + states:
        if tensor.device != device:
            raise RuntimeError(f"scan: xs and the state must be on one device, got {device} and {tensor.device}")
    if lengths is not None:
        lengths = read_lengths(lengths, sequences[0], batched=True)
        padded = padding.Padding(lengths, T, reverse) if T and len(lengths) else None
        sequences = [padded.fill(x) for x in sequences] if padded else sequences
    call = ScanCall(sequences, states, lengths, resets, reverse, engine)
    return (tuple, None, [nesting, state_nesting]), call


def _clock(steps: Any, states: list[Tensor], is_masked: bool, batch_first: bool) -> Tensor:
    """The sequence that takes the place of a missing input. The cell never sees it."""
    if isinstance(steps, bool) or not hasattr(steps, "__index__") or steps < 0:
        raise ValueError(f"scan: without xs, steps must be an integer of 0 or more, got {steps!r}")
    if is_masked and not (states and states[0].dim()):
        raise ValueError("scan: without xs, lengths and resets need a state that starts with the batch")
    B = states[0].shape[0] if is_masked else 1
    shape = (B, steps) if batch_first else (steps, B)
    return torch.empty(shape, dtype=torch.bool, device=states[0].device if states else None)


def run_loop(cell: Callable[..., Any], nesting: Any, call: ScanCall) -> Results:
    sequences, states, lengths, resets, reverse, _ = call
    T = sequences[0].shape[0]
    rows = [x.unbind() for x in sequences]
    active, returned, steps = None, None, []
    if lengths is not None and len(lengths):
        padded = padding.Padding(lengths, T, reverse)
        active, fillers = padded.active, [padded.first_state(state, resets) for state in states]
    is_guarded = active is not None and not torch.compiler.is_compiling()
    first_node = _compat.autograd.next_node_number() if is_guarded else 0
    for t in reversed(range(T)) if reverse else range(T):
        entering = states if resets is None else [padding.zero(state, ~resets[t]) for state in states]
        if active is not None:
            entering = _select(active[t], entering, fillers)
        given = [*(row[t] for row in rows), *entering]
        output, new_states, returned = trees.take_step(cell, nesting, given, returned)
        states = new_states if active is None else _select(active[t], new_states, states)
        steps.append(trees.leaves(output))
    ys = [torch.stack(leaves[::-1] if reverse else leaves) for leaves in zip(*steps, strict=True)]
    if is_guarded:
        guard_idle_rows([*sequences, *call.states], [*ys, *states], first_node, sequences[0].shape[1])
    return trees.with_leaves(output, ys if active is None else [padding.zero(y, active) for y in ys]), states


def start_in_python(
    cell: Callable[..., Any], nesting: Any, call: ScanCall, steps: int, run_rest: Callable[[ScanCall], Results]
) -> Results:
    """Takes that many steps as the loop, and leaves any others to `run_rest`."""
    if len(call.sequences[0]) <= steps:
        route.record(route.Route(route.LOOP, "the call ends before the cell's steps become alike"))
        return run_loop(cell, nesting, call)
    cut = len(call.sequences[0]) - steps if call.reverse else steps
    sizes = [cut, len(call.sequences[0]) - cut]
    sequences = zip(*[x.split(sizes) for x in call.sequences], strict=True)
    resets = (None, None) if call.resets is None else call.resets.split(sizes)
    lengths = (None, None) if call.lengths is None else (call.lengths.clamp(max=cut), (call.lengths - cut).clamp(min=0))
    parts = [
        ScanCall(list(x), call.states, own_lengths, own_resets, call.reverse, call.engine)
        for x, own_lengths, own_resets in zip(sequences, lengths, resets, strict=True)
    ]
    first, rest = parts[::-1] if call.reverse else parts
    output, states = run_loop(cell, nesting, first)
    outputs, states = run_rest(ScanCall(rest.sequences, states, *rest[2:]))
    pairs = zip(trees.leaves(output), trees.leaves(outputs), strict=True)
    return trees.with_leaves(outputs, [torch.cat(pair[::-1] if call.reverse else pair) for pair in pairs]), states


def _select(active: Tensor, new_states: Sequence[Tensor], states: Sequence[Tensor]) -> list[Tensor]:
    pairs = zip(new_states, states, strict=True)
    return [torch.where(padding.aligned(active, old), new, old.to(new.dtype)) for new, old in pairs]


def _tensors_in(tree: Any, name: str) -> tuple[list[Tensor], trees.Nesting]:
    """The leaves and their nesting. The two usual forms take no walk through the tree."""
    if type(tree) is Tensor:
        return [tree], None
    if type(tree) is tuple and len(tree) == 2 and type(tree[0]) is Tensor and type(tree[1]) is Tensor:
        return list(tree), (tuple, None, [None, None])
    leaves = trees.leaves(tree)
    if not leaves or not all(isinstance(leaf, Tensor) for leaf in leaves):
        raise TypeError(
            f"scan: {name} must be a tensor, a tuple or dict of tensors, or None, got {trees.outline(tree)}"
        )
    return leaves, trees.nesting_of(tree)
