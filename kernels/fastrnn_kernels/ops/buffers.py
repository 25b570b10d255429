"""Allocates the tensors that one direction's loops need, for any cell. `like` is any tensor on the device."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..compiler.backend import Cell
from ..engines.engine import Gradients, Launch


def operand_steps(planned: Launch, T: int, save: bool) -> int:
    """The number of steps whose operands are kept."""
    return T if save or planned.spec.config.keeps_every_operand else 2


def new_sequences(cell: Cell, like: Tensor, T: int, B: int, kept_steps: int, save: bool) -> list[Tensor | None]:
    """The sequences that follow the inputs: the operands, and with `save`, the buffers that hold saved values."""
    first = len(cell.signature.inputs)
    operands = [_new_buffer(cell, product.sequence, like, kept_steps, B) for product in cell.products]
    rest = range(first + len(operands), len(cell.buffers))
    return [
        *operands,
        *(_new_buffer(cell, n, like, T, B) if save and n in cell.saved_sequences else None for n in rest),
    ]


def new_gradients(cell: Cell, saved: Sequence[Any], like: Tensor, T: int, B: int, in_place: bool) -> Gradients:
    """With `in_place`, the gradients will overwrite the saved sequences."""
    sequences: list[Tensor | None] = [None] * len(saved)
    for n in cell.gradient_sequences:
        sequences[n] = saved[n] if in_place and saved[n] is not None else _new_buffer(cell, n, like, T, B)
    return Gradients(sequences, like.new_empty(B, cell.sums_width, dtype=torch.float32) if cell.sums_width else None)


def zero_padding(sequence: Tensor, used: int) -> Tensor:
    """Zeroes the columns that no kernel writes. cuBLAS reads them, and so may a hook on saved tensors."""
    if used < sequence.shape[-1]:
        sequence[..., used:].zero_()
    return sequence


def _new_buffer(cell: Cell, index: int, like: Tensor, T: int, B: int) -> Tensor:
    row_width, used, dtype = cell.buffers[index]
    return zero_padding(like.new_empty(T, B, row_width, dtype=dtype), used)
