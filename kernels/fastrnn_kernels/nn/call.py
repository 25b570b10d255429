"""Checks the arguments of a call and normalises their layout, and returns the results in the caller's layout."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from ..cells.setup import Setup
from .route import is_transformed


@dataclass(slots=True)
class Call:
    """Time comes first, there is a batch axis, and a packed input is still packed."""

    x: Tensor  # [T, B, I], or the rows of `packed`
    packed: PackedSequence | None
    batched: bool
    steps: int
    batch: int
    device: torch.device
    states: list[Tensor]  # [L*D, B, width] each, in packed order; empty for zeros
    lengths: Tensor | None  # [B] int64
    resets: Tensor | None  # [T, B] bool
    dtype: torch.dtype  # what the call computes in: autocast's, or else the weights'
    autocast: bool


def read_call(module: nn.RNNBase, setup: Setup, weight: Tensor, input: Any, hx: Any, lengths: Any, resets: Any) -> Call:
    """Raises what torch.nn's modules raise for the same mistake."""
    name = type(module).__name__
    packed = input if isinstance(input, PackedSequence) else None
    x = input if packed is None else packed.data
    if not isinstance(x, Tensor):
        if isinstance(x, torch.fx.Proxy):
            raise TypeError(f"torch.fx cannot trace into this {name}. Call fastrnn_kernels.revert(model) first.")
        raise TypeError(f"{name}: expected a tensor or a PackedSequence as input, got {type(x).__name__}")
    shape, device, dtype = x.shape, x.device, weight.dtype
    if packed is not None:
        if len(shape) != 2:
            raise RuntimeError(f"{name}: a packed input must have 2 dimensions, got {x.dim()}")
        if lengths is not None or resets is not None:
            raise ValueError(f"{name}: a PackedSequence takes no lengths or resets. Pass the padded tensor with them.")
    elif len(shape) not in (2, 3):
        got = f"{x.dim()}D tensor" if module.mode.startswith("RNN") else f"{x.dim()}D"
        raise ValueError(f"{name}: Expected input to be 2D or 3D, got {got} instead")
    if device != weight.device:
        raise RuntimeError(f"{name}: the input is on {device}, but the weights are on {weight.device}")
    kind = "cuda" if x.is_cuda else device.type  # the first is quicker
    autocast = kind != "meta" and torch.is_autocast_enabled(kind) and _is_cast(weight)
    if x.dtype != dtype and not (autocast and _is_cast(x)):
        raise ValueError(
            f"RNN input dtype ({x.dtype}) does not match weight dtype ({dtype}). "
            f"Convert input: input.to({dtype}), or convert model: model.to({x.dtype})"
        )
    if shape[-1] != setup.input_size:
        raise RuntimeError(f"input.size(-1) must be equal to input_size. Expected {setup.input_size}, got {shape[-1]}")

    batched = packed is not None or len(shape) == 3
    if resets is not None:
        resets = _time_first(module, _read_resets(module, resets, x), batched)
    if packed is None:
        x = _time_first(module, x, batched)
        steps, batch, _ = x.shape
    else:
        steps, batch = packed_sizes(packed)
    if steps == 0:
        raise RuntimeError("Expected sequence length to be larger than 0 in RNN")
    states = [] if hx is None else _read_states(module, setup, hx, x, batch if batched else None, autocast)
    if packed is not None:
        states = in_order(states, packed.sorted_indices)
    lengths = None if lengths is None else read_lengths(lengths, x, batched)
    dtype = torch.get_autocast_dtype(kind) if autocast else dtype
    return Call(x, packed, batched, steps, batch, device, states, lengths, resets, dtype, autocast)


def format_results(module: nn.RNNBase, call: Call, y: Tensor, states: list[Tensor]) -> tuple[Any, Any]:
    """The output and the last states, laid out like the input and the first ones."""
    output: Any = y
    if call.packed is not None:
        _, batch_sizes, order, back = call.packed
        output = PackedSequence(y, batch_sizes, order, back)
        states = in_order(states, back)
    elif not call.batched:
        output, states = y.squeeze(1), [state.squeeze(-2) for state in states]
    elif module.batch_first:
        output = y.transpose(0, 1)
    if module.batch_first and states[0].dim() == 4:  # a sequence of states
        states = [state.transpose(1, 2) for state in states]
    return output, tuple(states) if len(states) == 2 else states[0]


def packed_sizes(packed: PackedSequence) -> tuple[int, int]:
    """T and B."""
    sizes = packed.batch_sizes
    return (len(sizes), int(sizes[0])) if sizes.numel() else (0, 0)


def in_order(states: Any, indices: Tensor | None) -> Any:
    return states if indices is None else [state.index_select(-2, indices) for state in states]


def unpack(packed: PackedSequence, rows: Tensor, B: int) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the packed rows as [T, B, I] with zero padding, the lengths, and each row's place among the T * B.

    This is one scatter, where pad_packed_sequence would make a copy for each distinct length.
    """
    present = torch.arange(B, device="cpu") < packed.batch_sizes.unsqueeze(1)
    T = present.shape[0]
    both = torch.cat([present.sum(0), present.view(-1).nonzero().view(-1)]).to(rows.device, non_blocking=True)
    lengths, places = both.tensor_split([B])
    scatter = Tensor.index_copy if is_transformed() else Tensor.index_copy_  # vmap cannot write to an unbatched tensor
    return scatter(rows.new_zeros(T * B, rows.shape[1]), 0, places, rows).view(T, B, -1), lengths, places


def _is_cast(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.dtype != torch.float64


def _time_first(module: nn.RNNBase, tensor: Tensor, batched: bool) -> Tensor:
    if not batched:
        return tensor.unsqueeze(1)
    return tensor.transpose(0, 1) if module.batch_first else tensor


def _read_states(module: nn.Module, setup: Setup, hx: Any, x: Tensor, batch: int | None, autocast: bool) -> list[Any]:
    pair = len(setup.state_widths) == 2
    states = list(hx) if pair and isinstance(hx, (tuple, list)) else [hx]
    if len(states) != 1 + pair or not (isinstance(states[0], Tensor) and isinstance(states[-1], Tensor)):
        wanted = "a pair of tensors (h, c)" if pair else "one tensor"
        raise TypeError(f"{type(module).__name__}: expected {wanted} as the state, got {type(hx).__name__}")
    dims = 2 if batch is None else 3
    if states[0].ndim != dims or states[-1].ndim != dims:
        kind, names = "unbatched" if batch is None else "batched", "hx and cx" if pair else "hx"
        got = f"({states[0].dim()}-D, {states[1].dim()}-D) tensors" if pair else f"{states[0].dim()}-D tensor"
        raise RuntimeError(f"For {kind} {dims}-D input, {names} should also be {dims}-D but got {got}")
    if batch is None:
        states, batch = [state.unsqueeze(1) for state in states], 1
    device, dtype = x.device, x.dtype
    for index, state in enumerate(states):
        if state.shape != (shape := (len(setup.suffixes), batch, setup.state_widths[index])):
            hidden = f"hidden[{index}]" if pair else "hidden"
            raise RuntimeError(f"Expected {hidden} size {shape}, got {list(state.shape)}")
        if state.device != device:
            raise RuntimeError(f"The input is on {device}, but the state {'hc'[index]} is on {state.device}")
        if state.dtype != dtype and not (autocast and _is_cast(state)):
            raise RuntimeError(f"The input's dtype is {dtype}, but that of the state {'hc'[index]} is {state.dtype}")
    return states


def read_lengths(given: Any, x: Tensor, batched: bool) -> Tensor:
    """Values on a GPU are not read, since that would wait for it. They act as if clamped to 0..T."""
    T, B = x.shape[:2]
    lengths = given if isinstance(given, Tensor) else torch.tensor(given, device="cpu")
    if lengths.is_floating_point() or lengths.is_complex() or lengths.dtype == torch.bool:
        raise TypeError(f"lengths must be integers, got {lengths.dtype}")
    if not batched and lengths.dim() == 0:
        lengths = lengths[None]
    if lengths.shape != (B,):
        raise ValueError(f"lengths must have one entry for each of the {B} sequences, got shape {list(lengths.shape)}")
    if lengths.is_cpu and B > 0 and not torch.compiler.is_compiling() and type(lengths) is Tensor:  # not a fake one
        values = lengths.tolist()
        shortest, longest = min(values), max(values)
        if shortest < 0 or longest > T:
            raise ValueError(f"lengths must lie between 0 and the input's {T} steps, got {shortest} to {longest}")
    return _moved(lengths.long(), x)


def _read_resets(module: nn.RNNBase, resets: Any, x: Tensor) -> Tensor:
    if module.bidirectional:
        raise ValueError("resets need a module with one direction: in reverse, 'before a step' has no clear meaning")
    return read_resets(resets, x.shape[:-1], x)


def read_resets(resets: Any, shape: torch.Size, x: Tensor) -> Tensor:
    if not isinstance(resets, Tensor) or resets.dtype != torch.bool:
        raise TypeError(f"resets must be a bool tensor, got {getattr(resets, 'dtype', type(resets).__name__)}")
    if resets.shape != shape:
        raise ValueError(f"resets must have shape {list(shape)}, like the input, got {list(resets.shape)}")
    return _moved(resets, x)


def _moved(mask: Tensor, x: Tensor) -> Tensor:
    """Copies without waiting for the GPU. The caller may refill the mask before the GPU or a backward pass reads it."""
    if mask.is_cpu and not x.is_cpu and not torch.compiler.is_compiling():
        return (mask.clone() if mask.is_pinned() else mask).to(x.device, non_blocking=True)
    return mask.to(x.device, copy=torch.is_grad_enabled())
