"""Runs iterations of a user's model. It works on copies, so the user's own objects never change."""

import copy
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fastrnn_bench.measure.worker.harness import tensors_in

Value = TypeVar("Value")


class ModelCall(NamedTuple):
    """A model with the arguments of its call."""

    model: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    training: bool
    device: torch.device


class Iteration:
    """A forward pass of a copy of the model, and in training a backward pass from seeded gradients of its outputs."""

    def __init__(self, call: ModelCall, swap: Callable[[nn.Module], nn.Module]) -> None:
        """`swap` is applied to the copy. It is `convert` or `revert`."""
        model, self._args, self._kwargs = copy_of((call.model, call.args, call.kwargs))
        self.model, self._training = swap(model).train(call.training), call.training
        for module in self.model.modules():
            if isinstance(module, nn.RNNBase):
                module.flatten_parameters()  # or cuDNN would pay at every call for the copy's scattered weights
        self.inputs = [tensor for tensor in tensors_in([self._args, self._kwargs]) if tensor.requires_grad]
        self._leaves = [*self.inputs, *self.model.parameters()]
        self._output_gradients: dict[Any, Tensor] = {}

    def __call__(self) -> list[Tensor]:
        """Returns the model's output tensors. The gradients stay in `.grad`."""
        with torch.set_grad_enabled(self._training):
            outputs = list(tensors_in(self.model(*self._args, **self._kwargs)))
        if differentiable := [output for output in outputs if self._training and output.requires_grad]:
            gradients = [self._gradient_of(index, output) for index, output in enumerate(differentiable)]
            torch.autograd.backward(differentiable, gradients)
        return outputs

    def clear(self) -> None:
        """Drops what the last iteration left behind, as the end of a training step would."""
        for leaf in self._leaves:
            leaf.grad = None
        torch.clear_autocast_cache()

    def _gradient_of(self, index: int, output: Tensor) -> Tensor:
        key = index, output.shape
        if key not in self._output_gradients:
            generator = torch.Generator(output.device).manual_seed(index)
            values = torch.randn(output.shape, generator=generator, device=output.device)
            self._output_gradients[key] = values.to(output.dtype)
        return self._output_gradients[key]


def copy_of(value: Value) -> Value:
    """A deep copy, in which every tensor is a new leaf without a gradient."""
    with _CopyAsLeaves():
        return copy.deepcopy(value)


class _CopyAsLeaves(TorchFunctionMode):
    """torch refuses to copy a tensor that has a history, and copies the whole storage of a view."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is Tensor.__deepcopy__:
            return args[0].detach().clone().requires_grad_(args[0].requires_grad)
        return func(*args, **(kwargs or {}))


@contextmanager
def seeded(device: torch.device) -> Iterator[None]:
    """Seeds the generators of torch, NumPy and Python, and restores them afterwards."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        random.seed(0)
        np.random.seed(0)
        torch.default_generator.manual_seed(0)
        if device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(0)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)
