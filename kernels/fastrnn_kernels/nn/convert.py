"""Swaps torch's recurrent modules for ours inside an existing model, and back."""

import copy
import warnings

from torch import nn
from torch.nn.utils.parametrize import type_before_parametrizations

from .drop_in import DropIn, with_kernels
from .modules import GRU, LSTM, RNN
from .recurrent import Recurrent
from .route import check_engine
from .scan import Scan

_OURS: dict[type[nn.Module], type] = {nn.LSTM: LSTM, nn.GRU: GRU, nn.RNN: RNN}
_THEIRS: dict[type, type[nn.Module]] = {ours: theirs for theirs, ours in _OURS.items()}

# torch's `forward` calls these methods and ours does not, so an override of any of them could change the results.
_FORWARD_METHODS = {
    *("forward", "check_forward_args", "check_input", "check_hidden_size", "permute_hidden"),
    *("get_expected_hidden_size", "get_expected_cell_size", "_update_flat_weights", "_init_flat_weights"),
}
# Our classes add these names to torch's, so a module that has one of its own would be misread.
_ADDED_NAMES = {name for name in set(dir(DropIn)) - set(dir(nn.RNNBase)) if not name.startswith("__")}


def convert(model: nn.Module, engine: str = "auto") -> nn.Module:
    """Turns every nn.LSTM, nn.GRU and nn.RNN inside `model` into ours, in place, and returns `model`.

    The modules and their Parameters stay the same objects, so optimisers, tied weights, hooks and parametrizations
    keep working. If `model` is itself one of the three, it is left as it is, and a new module shares its Parameters.
    A warning names each recurrent module that cannot be converted, and says why.

    engine: as for the modules. Unless it is "auto", it also applies to those that were converted before.
    """
    check_engine(engine)
    if _torch_class(model) and not isinstance(model, DropIn) and not why_not_convertible(model):
        model = _shallow_copy(model)
    left = {}
    scanned = {id(cell) for layer in model.modules() if isinstance(layer, Scan) for cell in layer.modules()}
    for name, module in model.named_modules():
        if reason := why_not_convertible(module):
            if not (id(module) in scanned and isinstance(module, nn.RNNCellBase)):
                left[name or type(module).__name__] = reason
        elif theirs := _torch_class(module):
            if not isinstance(module, DropIn):
                own, ours = type_before_parametrizations(module), _OURS[theirs]
                _set_class(module, ours if own is theirs else with_kernels(own, ours))
            if engine != "auto":
                module.engine = engine  # type: ignore[assignment]
    _warn("convert", left)
    return model


def revert(model: nn.Module) -> nn.Module:
    """The inverse of `convert`: turns our LSTMs, GRUs and RNNs into torch's, with the same Parameters.

    It too works in place, unless `model` is itself such a module. A warning names each module that stays ours because
    torch's would compute something else.
    """
    if isinstance(model, DropIn) and not _why_not_revertible(model):
        model = _shallow_copy(model)
    left = {}
    for name, module in model.named_modules():
        if not isinstance(module, Recurrent):
            continue
        if reason := _why_not_revertible(module):
            left[name or type(module).__name__] = reason
            continue
        ours = type_before_parametrizations(module)
        _set_class(module, _THEIRS.get(ours) or vars(ours)["converted_from"])
        for setting in _ADDED_NAMES:
            vars(module).pop(setting, None)
    _warn("revert", left)
    return model


def why_not_convertible(module: nn.Module) -> str:
    """Why `convert` leaves this recurrent module as it is. It is empty for any other module."""
    own = type_before_parametrizations(module)
    if isinstance(module, nn.RNNCellBase):
        return f"{own.__name__} computes a single step. To fuse the loop around it, use fastrnn_kernels.scan"
    if getattr(module, "original_name", None) in ("LSTM", "GRU", "RNN"):
        return "it has been compiled by TorchScript. Convert the model that it was compiled from"
    theirs = _torch_class(module)
    if theirs is None or isinstance(module, DropIn):
        return ""
    if "forward" in vars(module):
        return "its forward has been replaced, as accelerate's hooks do. Convert the model before that happens"
    names = set(vars(module)).union(*(vars(base) for base in own.__mro__ if base not in theirs.__mro__))
    if overridden := sorted(names & _FORWARD_METHODS):
        return f"{own.__name__} overrides {', '.join(overridden)}. Let it subclass fastrnn_kernels.{theirs.__name__}"
    if clashes := sorted(name for name in _ADDED_NAMES if hasattr(module, name)):
        return f"{own.__name__} has its own {', '.join(clashes)}, which our modules use too. Rename it"
    return ""


def _why_not_revertible(module: Recurrent) -> str:
    own = type_before_parametrizations(module)
    if own not in _THEIRS and "converted_from" not in vars(own):
        return f"torch has no {own.__name__}"
    if module.zoneout or module.dropconnect:
        return "torch's modules have neither zoneout nor dropconnect"
    if module.return_state_sequence:
        return "torch's modules have no return_state_sequence"
    if "forward" in vars(module):
        return "its forward has been replaced, as accelerate's hooks do. Remove those hooks first"
    return ""


def _torch_class(module: nn.Module) -> type[nn.Module] | None:
    return next((theirs for theirs in _OURS if isinstance(module, theirs)), None)


def _set_class(module: nn.Module, new: type[nn.Module]) -> None:
    if type(module) is not type_before_parametrizations(module):
        # torch keeps parametrized weights as properties of a class that it made for this module.
        new = type(f"Parametrized{new.__name__}", (new,), dict(vars(type(module))))
    module.__class__ = new


def _shallow_copy(module: nn.Module) -> nn.Module:
    """Unlike copy.copy's, it has tables of parameters and hooks of its own."""
    twin = object.__new__(type(module))
    for name, value in vars(module).items():
        vars(twin)[name] = copy.copy(value) if isinstance(value, dict | list | set) else value
    return twin


def _warn(function: str, left: dict[str, str]) -> None:
    for reason in dict.fromkeys(left.values()):
        names = ", ".join(name for name in left if left[name] == reason)
        warnings.warn(f"{function} leaves {names} unchanged: {reason}.", stacklevel=3)
