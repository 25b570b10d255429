"""The steps past a sequence's length, which must have no effect on any result or gradient."""

from collections.abc import Sequence

import torch
from torch import Tensor


def active_steps(lengths: Tensor, T: int) -> Tensor:
    """[T, B], true where a step lies within its sequence."""
    return torch.arange(T, device=lengths.device)[:, None] < lengths


def aligned(mask: Tensor, tensor: Tensor) -> Tensor:
    """The mask of a tensor's leading axes, ready to broadcast against it."""
    if tensor.shape[: mask.dim()] != mask.shape:
        raise ValueError(f"with lengths, each output of a step must start with the batch of {mask.shape[-1]}")
    return mask.reshape(*mask.shape, *[1] * (tensor.dim() - mask.dim()))


def zero(tensor: Tensor, active: Tensor) -> Tensor:
    return torch.where(aligned(active, tensor), tensor, tensor.new_zeros(()))


def fill(sequences: Sequence[Tensor], active: Tensor) -> list[Tensor]:
    """Replaces the padding by each sequence's first step, or by another's if it is empty. A cell may give NaN for
    zeros, and 0 * NaN would reach the weights' gradients."""
    has_steps = active[0]
    rows = torch.where(has_steps, torch.arange(len(has_steps), device=active.device), has_steps.byte().argmax())
    return [torch.where(aligned(active, x), x, zero(x[0].detach(), has_steps).index_select(0, rows)) for x in sequences]
