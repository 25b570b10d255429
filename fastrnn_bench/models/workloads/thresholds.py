"""Moves the thresholds in a user's cell, to find out which results rounding could legitimately change.

Rounding can put a value that is close to a threshold on either side of it. At a jump, such as a comparison, that
changes the result. At a kink, such as ReLU's, it changes the gradient.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_JUMPS = {
    *("gt", "ge", "lt", "le", "__gt__", "__ge__", "__lt__", "__le__", "greater", "greater_equal", "less", "less_equal"),
    *("heaviside", "sign", "round", "floor", "ceil"),
}
_KINKS = {
    *("relu", "relu6", "leaky_relu", "prelu", "selu", "hardtanh", "hardsigmoid", "hardswish"),
    *("abs", "clamp", "clip", "clamp_min", "clamp_max", "maximum", "minimum", "max", "min"),
}


class MovedThresholds(TorchFunctionMode):
    """While this mode is active, an operator with a jump or a kink decides as if its argument were shifted.

    Shifts are relative to the argument's root mean square. `shift` applies to every such operator. `unit_shifts` has a
    value for each unit, and applies to the jumps whose argument has its shape. `seen` tells whether there was any
    such operator.
    """

    def __init__(self, shift: float = 0.0, unit_shifts: Tensor | None = None) -> None:
        super().__init__()
        self._shift, self._unit_shifts = shift, unit_shifts
        self.seen = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        is_reduction = name in ("max", "min") and not (len(args) == 2 and isinstance(args[1], Tensor))
        if (name not in _JUMPS and name not in _KINKS) or is_reduction:
            return func(*args, **kwargs)
        position = next((index for index, arg in enumerate(args) if _is_rounded(arg)), None)
        if position is None:
            return func(*args, **kwargs)
        self.seen = True

        def call_with(argument: Tensor) -> Tensor:
            return func(*args[:position], argument, *args[position + 1 :], **kwargs)

        value = args[position].detach()
        if name in _JUMPS and self._unit_shifts is not None and self._unit_shifts.shape == value.shape:
            shifts = self._unit_shifts
        elif self._shift:
            shifts = self._shift * (value != 0)  # an exact zero comes from a mask or a ReLU, and not from rounding
        else:
            return func(*args, **kwargs)
        shifted = call_with(args[position] + (shifts * value.double().square().mean().sqrt()).to(value.dtype))
        if name in _JUMPS:
            return shifted
        return call_with(value.clone()).detach() + (shifted - shifted.detach())  # only the gradient is shifted


def _is_rounded(argument: Any) -> bool:
    """Integers and parameters are the same in every model."""
    return isinstance(argument, Tensor) and argument.is_floating_point() and not isinstance(argument, nn.Parameter)
