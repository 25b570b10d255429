"""The tensors that one direction's loops need, for any cell."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..compiler.backend import Cell
from ..compiler.backend.layout import Buffer
from ..engines.engine import Gradients, Launch
from ..runtime.gemm import zero_padded
from ..runtime.prepared import PassBuilder, Ref


def new_sequences(builder: PassBuilder, planned: Launch, B: int, save: bool) -> list[Ref | None]:
    """The sequences that follow the inputs: the operands, and with `save`, the buffers that hold saved values."""
    alternates = not save and not planned.spec.config.keeps_every_operand  # between two steps' operands
    return [_new_buffer(builder, x, B, alternates) if x else None for x in _following(planned.spec.cell, save)]


def fake_sequences(cell: Cell, like: Tensor, T: int, B: int) -> list[Tensor | None]:
    """Tensors like those of `new_sequences` with `save`. `like` is any tensor on the device."""
    return [like.new_empty(T, B, x.row_width, dtype=x.dtype) if x else None for x in _following(cell, True)]


def new_gradients(builder: PassBuilder, cell: Cell, saved: Sequence[Any], B: int, in_place: bool) -> Gradients:
    """With `in_place`, the gradients will overwrite the saved sequences."""
    sequences: list[Ref | None] = [None] * len(saved)
    for n in cell.gradient_sequences:
        sequences[n] = saved[n] if in_place and saved[n] is not None else _new_buffer(builder, cell.buffers[n], B)
    return Gradients(sequences, builder.empty((B, cell.sums_width), torch.float32) if cell.sums_width else None)


def zero_padding(builder: PassBuilder, sequence: Ref, buffer: Buffer) -> None:
    """Zeroes the columns that no kernel writes. cuBLAS reads them, and so may a hook on saved tensors."""
    if padding := buffer.row_width - buffer.used:
        builder.call(Tensor.zero_, builder.call(Tensor.narrow, sequence, 2, buffer.used, padding))


def without_padding(builder: PassBuilder, sequence: Ref, buffer: Buffer) -> Ref:
    return sequence if buffer.used == buffer.row_width else builder.call(Tensor.narrow, sequence, 2, 0, buffer.used)


def with_padding(builder: PassBuilder, sequence: Ref, buffer: Buffer) -> Ref:
    return sequence if buffer.used == buffer.row_width else builder.call(zero_padded, sequence, buffer.row_width)


def _following(cell: Cell, save: bool) -> list[Buffer | None]:
    """The buffers after the inputs, with None for each that the forward pass does not write."""
    written = {product.sequence for product in cell.products}.union(cell.saved_sequences if save else ())
    return [cell.buffers[n] if n in written else None for n in range(len(cell.signature.inputs), len(cell.buffers))]


def _new_buffer(builder: PassBuilder, buffer: Buffer, B: int, has_two_steps: bool = False) -> Ref:
    width, dtype = buffer.row_width, buffer.dtype
    sequence = builder.empty((2, B, width), dtype) if has_two_steps else builder.sequence(B, width, dtype)
    zero_padding(builder, sequence, buffer)
    return sequence
