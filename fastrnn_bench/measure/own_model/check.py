"""Checks that a model gives the same outputs and gradients after `convert`, within the precision of its layers.

The reference is the same model with only its recurrent layers computed in fp64. That works for a model that cannot run
in fp64 as a whole, and its dropout masks stay the same.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

import fastrnn_kernels
from fastrnn_bench.measure.checks.reference import ERROR_FACTOR
from fastrnn_bench.measure.own_model.iteration import Iteration, ModelCall, seeded
from fastrnn_bench.measure.own_model.layers import autocast, precision
from fastrnn_bench.models.precision import PRECISIONS

NOISE_FACTOR = 2  # the error may also be this many times the effect of noise of the size of the minimum tolerance

_OPERATORS = torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu  # what nn.LSTM, nn.GRU and nn.RNN call

Tensors = list[Tensor]


def check(call: ModelCall, each_gradient: bool) -> dict[str, Any]:
    """The columns of the check, for whichever result comes closest to its tolerance.

    Without `each_gradient`, the gradients of all parameters count as one vector. In a whole model, some of them are
    zero but for rounding, such as that of a bias before a norm, and their relative error means nothing.
    """

    def results(swap: Callable[[nn.Module], nn.Module], mode: _InFp64 | None = None) -> list[Tensors]:
        return _results(Iteration(call, swap), mode, call.device, each_gradient)

    reference = _InFp64(noisy=False)
    exact = results(fastrnn_kernels.revert, reference)
    if not reference.min_tolerance:
        return {"status": "unchecked"}  # no layer of torch's ran, so there is nothing that `convert` could change
    before = _errors(results(fastrnn_kernels.revert), exact)
    noise = _errors(results(fastrnn_kernels.revert, _InFp64(noisy=True)), exact)
    after = _errors(results(fastrnn_kernels.convert), exact)
    tolerances = [
        max(ERROR_FACTOR * own if math.isfinite(own) else 0, NOISE_FACTOR * effect, reference.min_tolerance)
        for own, effect in zip(before, noise, strict=True)
    ]
    worst = max(range(len(exact)), key=lambda index: after[index] / tolerances[index], default=None)
    if worst is None or math.inf in tolerances:
        return {"status": "unchecked"}  # there are no results, or rounding alone changes their shapes
    return {
        "status": "ok" if after[worst] <= tolerances[worst] else "wrong",
        "rel_error": after[worst],
        "before_error": before[worst],
        "tolerance": tolerances[worst],
    }


def _results(iteration: Iteration, mode: "_InFp64 | None", device: torch.device, each_gradient: bool) -> list[Tensors]:
    """The outputs and gradients of one iteration, in the groups that are each compared as one vector."""
    for module in iteration.model.modules():
        if isinstance(module, nn.RNNBase):
            module.dropout = 0.0  # cuDNN and the kernels draw different masks between layers
            if mode:  # around each layer and not the model, so that it also holds when a checkpoint is recomputed
                module.forward = partial(mode.call, module.forward)  # type: ignore[method-assign]
    iteration.clear()
    with seeded(device):
        outputs = [[output.detach()] for output in iteration()]
    inputs, weights = (
        [torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for leaf in leaves if leaf.requires_grad]
        for leaves in (iteration.inputs, iteration.model.parameters())
    )
    if not iteration.model.training:
        return outputs
    return outputs + ([[gradient] for gradient in (*inputs, *weights)] if each_gradient else [inputs, weights])


def _errors(found: list[Tensors], exact: list[Tensors]) -> list[float]:
    if len(found) != len(exact):
        return [math.inf] * len(exact)
    return [_relative_error(*pair) for pair in zip(found, exact, strict=True)]


def _relative_error(found: Tensors, exact: Tensors) -> float:
    """Values that the reference does not have finite, such as masked logits, only have to be the same."""
    if [tensor.shape for tensor in found] != [tensor.shape for tensor in exact]:
        return math.inf
    difference = size = 0.0
    for value, truth in zip(map(_as_fp64, found), map(_as_fp64, exact), strict=True):
        same = (value == truth) | (value.isnan() & truth.isnan())
        difference += torch.where(same, 0, value - truth).square().sum().item()
        size += truth.nan_to_num(0, 0, 0).square().sum().item()
    error = math.sqrt(difference / size if size else difference)
    return error if math.isfinite(error) else math.inf


def _as_fp64(tensor: Tensor) -> Tensor:
    tensor = tensor.to_dense() if tensor.is_sparse else tensor
    return (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).double()


class _InFp64(TorchFunctionMode):
    """Computes torch's recurrent operators in fp64, and rounds their results to the dtype that they would have had.

    If it is `noisy`, it adds relative noise of the size of the minimum tolerance to their inputs and results. That
    shows how much the model amplifies rounding, as it does at a ReLU or an argmax.
    """

    def __init__(self, noisy: bool) -> None:
        super().__init__()
        self._noisy, self._calls = noisy, 0
        self.min_tolerance = 0.0  # of the lowest precision that it has seen

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self:
            return function(*args, **kwargs)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func not in _OPERATORS:
            return func(*args, **(kwargs or {}))
        x, cast = args[0], autocast(args[0].device.type)
        tolerance = PRECISIONS.get(precision(x, cast), PRECISIONS["fp32"]).min_tolerance
        self.min_tolerance = max(self.min_tolerance, tolerance)
        with torch.autocast(x.device.type, enabled=False):
            results = func(self._with_noise(x.double(), tolerance), *map(_doubled, args[1:]), **(kwargs or {}))
        dtype = cast if cast and x.dtype != torch.float64 else x.dtype
        return tuple(self._with_noise(result, tolerance).to(dtype) for result in results)

    def _with_noise(self, tensor: Tensor, size: float) -> Tensor:
        if not self._noisy:
            return tensor
        self._calls += 1
        generator = torch.Generator(tensor.device).manual_seed(-self._calls)  # the model's own draws stay the same
        return tensor * (1 + size * torch.randn(tensor.shape, generator=generator, device=tensor.device).double())


def _doubled(argument: Any) -> Any:
    if isinstance(argument, tuple | list):
        return [_doubled(item) for item in argument]
    return argument.double() if isinstance(argument, Tensor) and argument.is_floating_point() else argument
