"""Moves the thresholds in a user's cell, to find out which results rounding could legitimately change.

Rounding can put a value that is close to a threshold on either side of it. At a jump, such as a comparison or an
argmax, that changes the result. At a kink, such as ReLU's, it changes the gradient.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_JUMPS = {
    *("gt", "ge", "lt", "le", "__gt__", "__ge__", "__lt__", "__le__", "greater", "greater_equal", "less", "less_equal"),
    *("heaviside", "sign", "round", "floor", "ceil"),
}
_CHOICES = {"argmax": 1, "max": 1, "argmin": -1, "min": -1}  # each with the sign that makes its winner the largest
_KINKS = {
    *("relu", "relu6", "leaky_relu", "prelu", "selu", "hardtanh", "hardsigmoid", "hardswish"),
    *("abs", "clamp", "clip", "clamp_min", "clamp_max", "maximum", "minimum", "max", "min"),
}


class MovedThresholds(TorchFunctionMode):
    """While this mode is active, an operator with a jump or a kink decides as if its argument were shifted.

    Shifts are relative to the argument's root mean square. `shift` applies to every such operator, and handicaps the
    winner of an argmax. `unit_shifts` has a value for each unit, and applies to the jumps whose argument has its shape.
    """

    def __init__(self, shift: float = 0.0, unit_shifts: Tensor | None = None) -> None:
        super().__init__()
        self._shift, self._unit_shifts = shift, unit_shifts
        self.has_jumps = self.has_kinks = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if not (call := _Threshold.of(func, args, kwargs)):
            return func(*args, **kwargs)
        self.has_jumps |= call.is_jump
        self.has_kinks |= not call.is_jump
        if call.is_jump and self._unit_shifts is not None and self._unit_shifts.shape == call.argument.shape:
            return call.shifted(self._unit_shifts)
        if not self._shift:
            return func(*args, **kwargs)
        shifted = call.shifted(self._shift)
        if call.is_jump:
            return shifted
        # Only the gradient is shifted.
        return call.with_argument(call.argument.detach().clone()).detach() + (shifted - shifted.detach())


class CloseCalls(TorchFunctionMode):
    """Records in `rows` which batch rows have had a value within `margin` of a jump, while this mode was active."""

    def __init__(self, margin: float, batch: int, device: torch.device) -> None:
        super().__init__()
        self._margin = margin
        self.rows = torch.zeros(batch, dtype=torch.bool, device=device)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if (call := _Threshold.of(func, args, kwargs)) and call.is_jump:
            above, below = call.shifted(self._margin), call.shifted(-self._margin)
            differs = above != below if isinstance(above, Tensor) else above.indices != below.indices
            has_rows = differs.shape[:1] == self.rows.shape
            self.rows = self.rows | (differs.reshape(len(self.rows), -1).any(1) if has_rows else differs.any())
        return func(*args, **kwargs)


def only_decided(tensor: Tensor, decided: Tensor) -> Tensor:
    """Zeroes a tensor [T, B, ...] where `decided` [T, B] is false, or a tensor [B, ...] where `decided` [B] is.

    NaN and infinity stay. A tensor without a batch axis may depend on every row.
    """
    if tensor.shape[: decided.dim()] != decided.shape:
        decided = decided.all(-1)
        if tensor.shape[: decided.dim()] != decided.shape:
            return tensor
    return tensor * decided.reshape(decided.shape + (1,) * (tensor.dim() - decided.dim()))


@dataclass(frozen=True)
class _Threshold:
    """A call of an operator with a jump or a kink."""

    func: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    position: int  # of the argument that rounding affects
    is_choice: bool  # it chooses one index along an axis

    @classmethod
    def of(cls, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Self | None:
        name = getattr(func, "__name__", "")
        if name not in _JUMPS and name not in _KINKS and name not in _CHOICES:
            return None
        is_choice = name in _CHOICES and not (len(args) == 2 and isinstance(args[1], Tensor))
        if is_choice and not isinstance(_axis(args, kwargs), int):
            return None
        position = next((index for index, arg in enumerate(args) if _is_rounded(arg)), None)
        return None if position is None else cls(func, args, kwargs, position, is_choice)

    @property
    def is_jump(self) -> bool:
        return self.is_choice or self.func.__name__ in _JUMPS

    @property
    def argument(self) -> Tensor:
        return self.args[self.position]

    def with_argument(self, argument: Tensor) -> Any:
        return self.func(*self.args[: self.position], argument, *self.args[self.position + 1 :], **self.kwargs)

    def shifted(self, shift: float | Tensor) -> Any:
        value = self.argument.detach()
        if self.is_choice:
            sign, axis = _CHOICES[self.func.__name__], _axis(self.args, self.kwargs)
            best, winner = (sign * value).max(axis, keepdim=True)
            change = torch.zeros_like(value).scatter(axis, winner, -sign) * shift * _size(best)
        elif isinstance(shift, Tensor):
            change = shift * _size(value)
        else:
            change = shift * _size(value) * (value != 0)  # an exact zero comes from a mask or a ReLU, not from rounding
        return self.with_argument(self.argument + change.to(value.dtype))


def _axis(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return args[1] if len(args) > 1 else kwargs.get("dim", kwargs.get("axis"))


def _size(value: Tensor) -> Tensor:
    return value.double().nan_to_num(0, 0, 0).square().mean().sqrt()


def _is_rounded(argument: Any) -> bool:
    """Integers and parameters are the same in every model."""
    return isinstance(argument, Tensor) and argument.is_floating_point() and not isinstance(argument, nn.Parameter)
