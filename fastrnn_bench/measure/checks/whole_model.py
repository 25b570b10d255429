"""Checks a whole model's outputs and gradients, within the precision of its recurrent layers.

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
from fastrnn_bench.measure.own_model.iteration import Iteration, ModelCall
from fastrnn_bench.measure.own_model.layers import autocast, precision
from fastrnn_bench.models.precision import PRECISIONS
from fastrnn_bench.models.seeding import seeded
from fastrnn_bench.models.tensors import as_fp64, map_tensors, tensors_in
from fastrnn_bench.models.workloads.user_model import without_dropout_between_layers

NOISE_FACTOR = 2  # the error may also be this many times the effect of noise of the size of the minimum tolerance

_OPERATORS = torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu  # what nn.LSTM, nn.GRU and nn.RNN call

Tensors = list[Tensor]


class ModelTruth:
    """The reference's results in the groups that are each compared as one vector, and a tolerance for each group.

    Without `each_gradient`, the gradients of all parameters count as one vector. In a whole model, some of them are
    zero but for rounding, such as that of a bias before a norm, and their relative error means nothing.
    """

    def __init__(self, call: ModelCall, each_gradient: bool) -> None:
        self._call, self._each_gradient = call, each_gradient
        reference = _InFp64(noisy=False)
        self.exact = self.results(_in_torch, reference)
        self.before: list[float] = []  # the errors of the model in torch's own operators
        self.tolerances: list[float] = []
        if reference.min_tolerance:  # otherwise no recurrent layer ran, and the reference is the model itself
            self.before = self.errors(self.results(_in_torch))
            noise = self.errors(self.results(_in_torch, _InFp64(noisy=True)))
            self.tolerances = [
                max(ERROR_FACTOR * own if math.isfinite(own) else 0, NOISE_FACTOR * effect, reference.min_tolerance)
                for own, effect in zip(self.before, noise, strict=True)
            ]

    @property
    def can_check(self) -> bool:
        """A tolerance is infinite if rounding alone changes a result's shape."""
        return bool(self.tolerances) and math.inf not in self.tolerances

    def errors(self, found: list[Tensors], groups: int | None = None) -> list[float]:
        """The error of each group, or of that many at the start."""
        if len(found) != len(exact := self.exact[:groups]):
            return [math.inf] * len(exact)
        return list(map(_relative_error, found, exact))

    def results(self, swap: Callable[[nn.Module], nn.Module], mode: "_InFp64 | None" = None) -> list[Tensors]:
        """The outputs and gradients of one iteration of a copy of the model, after `swap`."""
        iteration = Iteration(self._call, swap)
        for module in without_dropout_between_layers(iteration.model).modules():
            # The mode is around each layer and not the model, so that it also holds when a checkpoint is recomputed.
            if mode and (isinstance(module, nn.RNNBase) or _is_ours(module)):
                call = mode.call_ours if _is_ours(module) else mode.call
                module.forward = partial(call, module.forward)  # type: ignore[method-assign]
        iteration.clear()
        with seeded(self._call.device):
            outputs = [[output.detach()] for output in iteration()]
        if not self._call.training:
            return outputs
        inputs, weights = (
            [torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for leaf in leaves if leaf.requires_grad]
            for leaves in (iteration.inputs, iteration.model.parameters())
        )
        return outputs + (
            [[gradient] for gradient in (*inputs, *weights)] if self._each_gradient else [inputs, weights]
        )


def check(call: ModelCall, each_gradient: bool) -> dict[str, Any]:
    """Checks the model after `convert`. Returns the columns of the result that comes closest to its tolerance."""
    truth = ModelTruth(call, each_gradient)
    if not truth.can_check:
        return {"status": "unchecked"}
    after, tolerances = truth.errors(truth.results(fastrnn_kernels.convert)), truth.tolerances
    worst = max(range(len(after)), key=lambda index: after[index] / tolerances[index])
    return {
        "status": "ok" if after[worst] <= tolerances[worst] else "wrong",
        "rel_error": after[worst],
        "before_error": truth.before[worst],
        "tolerance": tolerances[worst],
    }


def _in_torch(model: nn.Module) -> nn.Module:
    """The model without our kernels. A layer that torch has no module for runs as its loop."""
    model = fastrnn_kernels.revert(model)
    for module in filter(_is_ours, model.modules()):
        module.engine = "torch"  # type: ignore[assignment]
    return model


def _is_ours(module: nn.Module) -> bool:
    packages = {base.__module__.partition(".")[0] for base in type(module).__mro__}
    return "fastrnn_kernels" in packages and hasattr(module, "engine")


def _relative_error(found: Tensors, exact: Tensors) -> float:
    """Values that the reference does not have finite, such as masked logits, only have to be the same."""
    if [tensor.shape for tensor in found] != [tensor.shape for tensor in exact]:
        return math.inf
    difference = size = 0.0
    for value, truth in zip(map(as_fp64, found), map(as_fp64, exact), strict=True):
        same = (value == truth) | (value.isnan() & truth.isnan())
        difference += torch.where(same, 0, value - truth).square().sum().item()
        size += truth.nan_to_num(0, 0, 0).square().sum().item()
    error = math.sqrt(difference / size if size else difference)
    return error if math.isfinite(error) else math.inf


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

    def call_ours(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Runs one of our layers, whose loop may hold any operators."""
        x = next((tensor for tensor in tensors_in([args, kwargs]) if tensor.is_floating_point()), None)
        if x is None:
            return forward(*args, **kwargs)
        tolerance = self._tolerance(x)
        with torch.no_grad(), torch.random.fork_rng([x.device] if x.is_cuda else []):
            dtypes = [tensor.dtype for tensor in tensors_in(forward(*args, **kwargs))]
        with torch.autocast(x.device.type, enabled=False), _AllInFp64():
            args, kwargs = map_tensors(partial(self._with_noise, size=tolerance), (args, kwargs))
            results = forward(*args, **kwargs)
        return map_tensors(lambda result: self._with_noise(result, tolerance).to(dtypes.pop(0)), results)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func not in _OPERATORS:
            return func(*args, **(kwargs or {}))
        x, cast = args[0], autocast(args[0].device.type)
        tolerance = self._tolerance(x)
        states_and_weights = map_tensors(lambda each: each.double() if each.is_floating_point() else each, args[1:])
        with torch.autocast(x.device.type, enabled=False):
            results = func(self._with_noise(x.double(), tolerance), *states_and_weights, **(kwargs or {}))
        dtype = cast if cast and x.dtype != torch.float64 else x.dtype
        return tuple(self._with_noise(result, tolerance).to(dtype) for result in results)

    def _tolerance(self, x: Tensor) -> float:
        tolerance = PRECISIONS.get(precision(x, autocast(x.device.type)), PRECISIONS["fp32"]).min_tolerance
        self.min_tolerance = max(self.min_tolerance, tolerance)
        return tolerance

    def _with_noise(self, tensor: Tensor, size: float) -> Tensor:
        if not self._noisy or not tensor.is_floating_point():
            return tensor
        self._calls += 1
        generator = torch.Generator(tensor.device).manual_seed(-self._calls)  # the model's own draws stay the same
        return tensor * (1 + size * torch.randn(tensor.shape, generator=generator, device=tensor.device).double())


class _AllInFp64(TorchFunctionMode):
    """Gives every operator its arguments in fp64. A weight is converted once, however many steps use it."""

    def __init__(self) -> None:
        super().__init__()
        self._converted: dict[Tensor, Tensor] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        args, kwargs = map_tensors(self._widened, (args, kwargs or {}))
        return (Tensor.double if func is Tensor.float else func)(*args, **(kwargs or {}))

    def _widened(self, tensor: Tensor) -> Tensor:
        wide = torch.complex128 if tensor.is_complex() else torch.float64
        if tensor.dtype == wide or not (tensor.is_floating_point() or tensor.is_complex()):
            return tensor
        if tensor not in self._converted:
            with torch.enable_grad():  # its first use may be one that needs no gradient
                self._converted[tensor] = tensor.to(wide)
        return self._converted[tensor]
