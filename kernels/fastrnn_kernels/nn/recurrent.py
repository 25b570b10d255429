"""Runs a module's call: chooses the backend, and goes through the layers and directions."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .. import _compat
from ..arguments import Direction, LayerConfig, Masks, Weights
from ..engines.single_step import run_step
from ..ops import autograd, reference
from .base import RecurrentBase
from .call import Call, format_results, read_call, unpack
from .fallback import run_builtin
from .route import BUILTIN, CUDNN, LOOP, Choice, Route, route
from .scan import Scan, explain_scan


class Recurrent(RecurrentBase):
    def forward(self, input: Any, hx: Any = None, lengths: Any = None, resets: Tensor | None = None) -> tuple[Any, Any]:
        """As torch.nn's modules, and optionally:

        lengths: B integers. Past its length a sequence outputs zeros and keeps its state; the reverse direction
            starts there.
        resets: bool, the input's shape without its last axis. Every layer's state is zeroed before such a step.
        """
        layers = self._weights_of(self._suffixes())
        call = read_call(self, layers[0].weight_ih, input, hx, lengths, resets)
        config = self._layer_config()
        choice = route(self, call, config, layers[0])
        if (
            choice.backend in (BUILTIN, CUDNN) and _compat.autograd.is_jit_tracing()
        ):  # torch's own code freezes neither T nor B
            return super().forward(input, hx)
        if choice.backend == CUDNN:  # which casts for autocast by itself
            weights = _compat.modules.flattened_weights(self) or _present(layers)
            return format_results(self, call, *run_builtin(self, call, weights))
        self._check_weights(layers)
        if not call.autocast:
            return format_results(self, call, *self._run(choice, config, call, layers))
        call.x, call.states = call.x.to(call.dtype), [state.to(call.dtype) for state in call.states]
        layers = [Weights(*[w if w is None else w.to(call.dtype) for w in layer]) for layer in layers]  # type: ignore[arg-type]
        with torch.autocast(call.x.device.type, enabled=False):
            return format_results(self, call, *self._run(choice, config, call, layers))

    def _run(
        self, choice: Choice, config: LayerConfig, call: Call, layers: list[Weights]
    ) -> tuple[Tensor, list[Tensor]]:
        if choice.single_step:
            return run_step(choice.single_step, call.x, call.states, layers, call.resets)
        if choice.backend == BUILTIN:
            return run_builtin(self, call, _present(layers))
        if call.packed is not None:
            x, lengths, places = unpack(call.packed, call.x)
            y, states = self._run_layers(choice, config, x, call.states, layers, Masks(lengths))
            return y.flatten(0, 1).index_select(0, places), states
        x = call.x
        if call.lengths is not None:  # a NaN in the padding would reach weight_ih's gradient, as 0 * NaN
            x = torch.where((torch.arange(x.shape[0], device=x.device)[:, None] < call.lengths)[..., None], x, 0)
        return self._run_layers(choice, config, x, call.states, layers, Masks(call.lengths, call.resets))

    def _run_layers(
        self, choice: Choice, config: LayerConfig, x: Tensor, states: list[Tensor], layers: list[Weights], masks: Masks
    ) -> tuple[Tensor, list[Tensor]]:
        """Every random mask is drawn here, so the kernels and the reference loop get the same ones from one seed."""
        run = reference.run_layers if choice.backend == LOOP else partial(autograd.run_layers, choice.plan)
        parts = 1 if choice.is_one_stack else self.num_layers
        first: list[Any] = [(state,) if parts == 1 else state.chunk(parts) for state in states]
        h0s, c0s = first + [[None] * parts] * (2 - len(states))
        hs, cs, size = [], [], len(layers) // parts
        for part in range(parts):
            if part > 0 and self.training and self.dropout > 0:
                x = functional.dropout(x.contiguous(), self.dropout)
            directions = [self._regularise(x, weights, masks) for weights in layers[part * size : (part + 1) * size]]
            x, c_sequence, h, c = run(config, x, h0s[part], c0s[part], directions)
            hs.append(_by_direction(x, config) if self.return_state_sequence else h)
            cs.append(c if c_sequence is None else _by_direction(c_sequence, config))
        return x, [_joined(hs), _joined(cs)] if self.mode == "LSTM" else [_joined(hs)]

    def _regularise(self, x: Tensor, weights: Weights, masks: Masks) -> Direction:
        if self.training and self.zoneout > 0:
            shape = (*x.shape[:2], weights.weight_hh.shape[-1])
            masks = Masks(*masks[:2], x.new_empty(shape, dtype=torch.bool).bernoulli_(1 - self.zoneout))
        if self.training and self.dropconnect > 0:
            weights = Weights(weights.weight_ih, functional.dropout(weights.weight_hh, self.dropconnect), *weights[2:])
        return Direction(weights, masks)


def explain(
    module: Recurrent | Scan, input: Any, hx: Any = None, lengths: Any = None, resets: Tensor | None = None
) -> Route:
    """What `module(input, ...)` would run, as `.backend`, and why, as `.reason`. Nothing is compiled or launched."""
    if isinstance(module, Scan):
        return explain_scan(module, input, hx, lengths, resets)
    if not isinstance(module, Recurrent):
        raise TypeError(
            f"explain takes a module of fastrnn_kernels, got {type(module).__module__}.{type(module).__name__}"
        )
    weights = module._weights("_l0")
    call = read_call(module, weights.weight_ih, input, hx, lengths, resets)
    return Route(*route(module, call, module._layer_config(), weights)[:2])


def _present(layers: list[Weights]) -> list[Tensor]:
    return [weight for layer in layers for weight in layer if weight is not None]


def _by_direction(sequence: Tensor, config: LayerConfig) -> Tensor:
    """Copies [T, B, D*width] to [D, T, B, width]."""
    return torch.stack(sequence.chunk(config.directions, -1))


def _joined(tensors: list[Any]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors)
