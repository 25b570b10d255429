"""What lets our LSTM, GRU and RNN stand in for torch's, among tools that were written for torch's."""

import functools
import warnings
from typing import Any, NoReturn

from torch import nn

from .. import _compat
from .recurrent import Recurrent


class DropIn(Recurrent):
    """Comes before nn.LSTM, nn.GRU or nn.RNN among the bases of a class, and replaces its `forward`."""

    def extra_repr(self) -> str:
        """It always names the engine, so that printing a model shows which layers are ours."""
        return super().extra_repr() + ", engine='auto'" * (self.engine == "auto")

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "qconfig":  # torch's quantisation sets this on every module, and then picks them by exact type
            warnings.warn(
                f"torch's quantisation skips fastrnn_kernels' {type(self).__name__}. "
                "To quantise this layer, call fastrnn_kernels.revert(model) first.",
                stacklevel=2,
            )
        super().__setattr__(name, value)

    def __prepare_scriptable__(self) -> NoReturn:
        raise RuntimeError(
            f"TorchScript cannot compile fastrnn_kernels' {type(self).__name__}. "
            "Call fastrnn_kernels.revert(model) first."
        )


@functools.cache
def with_kernels(subclass: type, ours: type) -> type[nn.Module]:
    """The class of a converted instance of a user's subclass. Our class comes between the user's and torch's."""

    def reduce(module: nn.Module, protocol: int) -> tuple[Any, ...]:  # pickle could not find this class by its name
        return _new_with_kernels, (subclass, ours), module.__getstate__()

    members = {"converted_from": subclass, "__module__": subclass.__module__, "__reduce_ex__": reduce}
    return type(subclass.__name__, (subclass, ours), members)


def _new_with_kernels(subclass: type, ours: type) -> nn.Module:
    """Pickles name this function."""
    return object.__new__(with_kernels(subclass, ours))


_compat.modules.let_dynamo_trace(DropIn)
