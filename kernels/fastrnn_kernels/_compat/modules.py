"""Private names of nn.Module and nn.RNNBase, and what lets torch.compile trace our subclasses of them."""

import functools
import importlib.util
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
from torch import nn

from .lookup import find

_DYNAMO = "torch._dynamo"
_is_capturing = ContextVar("is_capturing", default=False)

Function = TypeVar("Function", bound=Callable[..., Any])


def _once_dynamo_is_imported(then: Callable[[Any], object]) -> None:
    """Importing Dynamo takes seconds, which a program that never compiles should not pay."""
    if _DYNAMO in sys.modules:
        then(sys.modules[_DYNAMO])
    else:
        sys.meta_path.insert(0, _AfterImport(_DYNAMO, then))


def allow_in_graph(function: Function) -> Function:
    """torch.compiler's decorator of that name, without the import of Dynamo."""
    _once_dynamo_is_imported(lambda dynamo: dynamo.allow_in_graph(function))
    return function


@contextmanager
def capturing_a_step() -> Iterator[None]:
    """For the time in which a scan traces or checks its cell."""
    token = _is_capturing.set(True)
    try:
        yield
    finally:
        _is_capturing.reset(token)


def is_capturing_a_step() -> bool:
    """Dynamo takes the answer as a constant."""
    return _is_capturing.get()


def may_break_graph() -> bool:
    """Whether the torch.compile that is tracing this call surely allows a graph break."""
    tracer = find(torch, "_dynamo.symbolic_convert.InstructionTranslator.current_tx", lambda: None)()
    return not (find(tracer, "one_graph", True) or find(tracer, "error_on_graph_break", False))


def let_dynamo_trace(ours: type) -> None:
    """Exempts this class from Dynamo's refusal of every instance of nn.LSTM, nn.GRU and nn.RNN.

    The setting `allow_rnn` would exempt torch's own modules too, and torch.compile would then unroll those over time.
    So it is switched on only while Dynamo takes in one of ours. If Dynamo changes, ours cause a graph break instead.
    """

    def patch(dynamo: Any) -> None:
        builder = find(dynamo, "variables.builder")
        wrap_module, config = find(builder, "VariableBuilder.wrap_module"), find(builder, "config")
        if wrap_module is None or not hasattr(config, "allow_rnn"):
            return

        @functools.wraps(wrap_module)
        def wrap_ours_too(self: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
            with config.patch(allow_rnn=config.allow_rnn or isinstance(value, ours)):
                return wrap_module(self, value, *args, **kwargs)

        builder.VariableBuilder.wrap_module = wrap_ours_too

    _once_dynamo_is_imported(patch)


class _AfterImport:
    """An import hook that calls `then` on one module, as soon as that has been imported."""

    def __init__(self, name: str, then: Callable[[Any], object]) -> None:
        self.name, self.then = name, then

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != self.name:
            return None
        self.name = ""  # so that the search below passes this hook by
        spec: Any = importlib.util.find_spec(name)
        self.name = name
        if spec is not None:
            self.loader, spec.loader = spec.loader, self
        return spec

    def create_module(self, spec: Any) -> None:
        return None

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self.loader
        self.loader.exec_module(module)
        self.then(module)


_once_dynamo_is_imported(lambda dynamo: dynamo.assume_constant_result(may_break_graph))
_once_dynamo_is_imported(lambda dynamo: dynamo.assume_constant_result(is_capturing_a_step))


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """Those parameters that can be found faster than by getattr. Parametrized weights are not among them."""
    return module.__dict__.get("_parameters", {})


def flattened_weights(module: nn.RNNBase) -> list[Any] | None:
    """The weights, as views of the one buffer that cuDNN reads. Without them, cuDNN copies the weights at each call."""
    if not hasattr(module, "_update_flat_weights"):
        return None
    module._update_flat_weights()
    return None if any(weight is None for weight in module._flat_weights) else module._flat_weights


def register_weights(module: nn.RNNBase, names: list[list[str]]) -> None:
    """Tells nn.RNNBase that the parameters of each layer and direction have been replaced by these."""
    module._all_weights = names
    if hasattr(module, "_init_flat_weights"):
        module._init_flat_weights()
