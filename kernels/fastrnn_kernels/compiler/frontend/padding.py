"""The steps past a sequence's length, which must have no effect on any result or gradient."""

import torch
from torch import Tensor


class Padding:
    """A padded row repeats its sequence's first step, or another's if it is empty. On any other values a cell may give
    NaN, and 0 * NaN would reach the weights' gradients."""

    def __init__(self, lengths: Tensor, T: int, reverse: bool) -> None:
        self.active = torch.arange(T, device=lengths.device)[:, None] < lengths  # [T, B]
        self._rows = torch.where(lengths > 0, torch.arange(len(lengths), device=lengths.device), lengths.argmax())
        self._times = (lengths[self._rows] - 1).clamp(0, T - 1) if reverse else torch.zeros_like(self._rows)

    def fill(self, sequence: Tensor) -> Tensor:
        first = zero(sequence.detach()[self._times, self._rows], self.active[self._times, self._rows])
        return torch.where(aligned(self.active, sequence), sequence, first)

    def first_state(self, state: Tensor, resets: Tensor | None) -> Tensor:
        """The state that enters that step."""
        first = state.detach()[self._rows]
        return first if resets is None else zero(first, ~resets[self._times, self._rows])


def aligned(mask: Tensor, tensor: Tensor) -> Tensor:
    """The mask of a tensor's leading axes, ready to broadcast against it."""
    if tensor.shape[: mask.dim()] != mask.shape:
        raise ValueError(f"with lengths, each output of a step must start with the batch of {mask.shape[-1]}")
    return mask.reshape(*mask.shape, *[1] * (tensor.dim() - mask.dim()))


def zero(tensor: Tensor, active: Tensor) -> Tensor:
    return torch.where(aligned(active, tensor), tensor, tensor.new_zeros(()))
