"""Runs iterations of a user's model. It works on copies, so the user's own objects never change."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastrnn_bench.models.seeding import OutputGradients
from fastrnn_bench.models.tensors import leaf_copy, tensors_in
from fastrnn_bench.models.workloads.user_model import with_flat_weights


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
        model, self._args, self._kwargs = leaf_copy((call.model, call.args, call.kwargs))
        self.model, self._training = with_flat_weights(swap(model)).train(call.training), call.training
        self.inputs = [tensor for tensor in tensors_in([self._args, self._kwargs]) if tensor.requires_grad]
        self._leaves = [*self.inputs, *self.model.parameters()]
        self._gradients_of = OutputGradients()

    def __call__(self) -> list[Tensor]:
        """Returns the model's output tensors. The gradients stay in `.grad`."""
        with torch.set_grad_enabled(self._training):
            outputs = list(tensors_in(self.model(*self._args, **self._kwargs)))
        if differentiable := [output for output in outputs if self._training and output.requires_grad]:
            torch.autograd.backward(differentiable, self._gradients_of(differentiable))
        return outputs

    def clear(self) -> None:
        """Drops what the last iteration left behind, as the end of a training step would."""
        for leaf in self._leaves:
            leaf.grad = None
        torch.clear_autocast_cache()
