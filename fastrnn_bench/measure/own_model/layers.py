"""Finds a model's recurrent layers, and records the calls that they get, so that each can be run without the model."""

import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import type_before_parametrizations
from torch.nn.utils.rnn import PackedSequence

import fastrnn_kernels
from fastrnn_bench.measure.own_model.iteration import Iteration, ModelCall
from fastrnn_bench.models import requirements
from fastrnn_bench.models.seeding import seeded
from fastrnn_bench.models.tensors import leaf_copy, tensors_in

UNCHANGED = "unchanged"  # the backend of a layer that `convert` leaves as it is

_PRECISIONS = {torch.float64: "fp64", torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}


class LayerCall(NamedTuple):
    """One call of a layer, and the state of the thread at that call."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    device_type: str
    grad_enabled: bool
    autocast: torch.dtype | None

    @property
    def input(self) -> Any:
        return self.args[0] if self.args else self.kwargs.get("input", next(tensors_in(self.kwargs), None))

    def repeat(self, function: Callable[..., Any], *first: Any) -> Any:
        """Calls the function with these arguments after the `first`, in that state."""
        autocast = torch.autocast(self.device_type, self.autocast, enabled=self.autocast is not None)
        with torch.set_grad_enabled(self.grad_enabled), autocast:
            return function(*first, *self.args, **self.kwargs)


class Replay(nn.Module):
    """A model that consists of one layer. Its argument is a list of that layer's calls, and it makes them in turn."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, calls: list[LayerCall]) -> list[Any]:
        return [call.repeat(self.layer) for call in calls]


class Layer(NamedTuple):
    name: str
    module: nn.Module
    calls: list[LayerCall]


def find_layers(call: ModelCall) -> tuple[list[Layer], bool]:
    """Runs one iteration. Returns the recurrent layers, and whether any output of the model has a gradient."""
    iteration = Iteration(call, fastrnn_kernels.revert)
    layers = [Layer(name, module, []) for name, module in iteration.model.named_modules() if _is_recurrent(module)]
    with ExitStack() as stack, seeded(call.device):
        for layer in layers:
            if isinstance(layer.module, nn.RNNBase | nn.RNNCellBase):
                stack.enter_context(_recording_calls(layer))
        iteration.clear()
        differentiable = any(output.requires_grad for output in iteration())
    iteration.clear()
    return layers, differentiable


def _is_recurrent(module: nn.Module) -> bool:
    """A layer that TorchScript has compiled has lost its class, but `convert` still warns about it."""
    is_leaf = next(module.children(), None) is None
    return isinstance(module, nn.RNNBase | nn.RNNCellBase) or (is_leaf and bool(_convert(module)[1]))


def _convert(layer: nn.Module) -> tuple[Any, str]:
    """The layer after `convert` and, if that leaves it unchanged, the reason that its warning gives."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        converted = fastrnn_kernels.convert(layer)
    found = re.search(r" unchanged: (.*)\.$", str(caught[0].message)) if caught and converted is layer else None
    return converted, found[1] if found else ""


@contextmanager
def _recording_calls(layer: Layer) -> Iterator[None]:
    """Records `layer(x)` before any hook changes its arguments, and `layer.forward(x)`, which runs no hook."""
    module, forward, is_recorded = layer.module, layer.module.forward, False

    def record(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        nonlocal is_recorded
        kind = next(module.parameters()).device.type
        layer.calls.append(LayerCall(*leaf_copy((args, kwargs)), kind, torch.is_grad_enabled(), autocast(kind)))
        is_recorded = True

    def recording_forward(*args: Any, **kwargs: Any) -> Any:
        nonlocal is_recorded
        if not is_recorded:
            record(module, args, kwargs)
        is_recorded = False
        return forward(*args, **kwargs)

    hook = module.register_forward_pre_hook(record, prepend=True, with_kwargs=True)
    with hook, mock.patch.object(module, "forward", recording_forward):
        yield


def describe(layer: Layer) -> dict[str, Any]:
    """The layer's sizes at its largest call, and the backend that runs it after `convert`."""
    module = layer.module
    row = {"module": type_before_parametrizations(module).__name__, "calls": len(layer.calls)}
    converted, reason = _convert(module)
    if not layer.calls:
        return row | {"backend": UNCHANGED if reason else "", "reason": reason or "the model did not call it"}

    largest = max(layer.calls, key=lambda call: next(tensors_in(call.input)).numel())
    row |= _sizes(module, largest.input) | {"precision": precision(next(module.parameters()), largest.autocast)}
    if isinstance(module, nn.RNNCellBase) and len(layer.calls) > 1:
        reason = f"it is called {len(layer.calls)} times in a loop, which fastrnn_kernels.scan may be able to fuse"
    if reason:
        return row | {"backend": UNCHANGED, "reason": reason}

    routes = [call.repeat(fastrnn_kernels.explain, converted) for call in (largest, *layer.calls)]
    return row | {"backend": "+".join(dict.fromkeys(route.backend for route in routes)), "reason": routes[0].reason}


def autocast(device_type: str) -> torch.dtype | None:
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else None


def precision(weight: Tensor, autocast_dtype: torch.dtype | None) -> str:
    """The precision in which a layer with this weight computes, by the names of `--precision`."""
    if autocast_dtype and weight.dtype != torch.float64:
        return f"amp-{_PRECISIONS[autocast_dtype]}"
    cudnn: Any = torch.backends.cudnn
    switch = cudnn.rnn if cudnn.enabled else torch.backends.cuda.matmul
    allows_tf32 = switch.fp32_precision == "tf32" and not requirements.tf32(weight.device)
    return "tf32" if weight.dtype == torch.float32 and allows_tf32 else _PRECISIONS[weight.dtype]


def _sizes(module: Any, input: Any) -> dict[str, Any]:
    packed = isinstance(input, PackedSequence)
    if packed:
        T, B = len(input.batch_sizes), int(input.batch_sizes[0])
    elif isinstance(module, nn.RNNCellBase):
        T, B = 1, len(input) if input.dim() == 2 else 1
    elif input.dim() == 2:
        T, B = len(input), 1
    else:
        T, B = input.shape[1::-1] if module.batch_first else input.shape[:2]
    return {
        "seq_len": T,
        "batch": B,
        "input_size": module.input_size,
        "hidden_size": module.hidden_size,
        "layers": getattr(module, "num_layers", 1),
        "bidirectional": getattr(module, "bidirectional", False),
        "packed": packed,
    }
