"""Runs a module's call: through the kernels, through torch's own operator, or as the reference loop."""

import itertools
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .. import _compat, executor
from ..arguments import Direction, LayerConfig, RowMasks, Weights
from ..cells.stack import Stack, stack_program
from ..executor.function import is_differentiated
from ..planning.chains import Plans
from . import fallback, loop, route
from .base import RecurrentBase
from .call import Call, format_results, read_call, unpack
from .route import BUILTIN, CUDNN, LOOP, Route
from .scan import Scan, explain_scan

Settings = tuple[tuple[Any, ...], tuple[Any, ...]]  # the fields of a `LayerConfig`, and those of a `Stack`


class Recurrent(RecurrentBase):
    def forward(self, input: Any, hx: Any = None, lengths: Any = None, resets: Tensor | None = None) -> tuple[Any, Any]:
        """As torch.nn's modules, and optionally:

        lengths: B integers. Past its length a sequence outputs zeros and keeps its state; the reverse direction
            starts there.
        resets: bool, the input's shape without its last axis. Every layer's state is zeroed before such a step.
        """
        layers = self._weights_of(self._suffixes())
        call = read_call(self, layers[0].weight_ih, input, hx, lengths, resets)
        settings = self._layer_config(), self._stack(call, layers[0])
        chosen, plans = self._route(call, settings, layers)
        route.record(chosen)
        if chosen.backend in (BUILTIN, CUDNN):
            if _compat.autograd.is_jit_tracing():  # torch's own code freezes neither T nor B
                return super().forward(input, hx)
            if torch.compiler.is_dynamo_compiling() and not _compat.autograd.is_exporting():
                # The graph breaks, as it does at torch's own module.
                return torch.compiler.disable(Recurrent.forward)(self, input, hx)
        if chosen.backend == CUDNN:  # which casts for autocast by itself
            weights = _compat.modules.flattened_weights(self) or _present(layers)
            return format_results(self, call, *fallback.run_builtin(self, call, weights))
        self._check_weights(layers)
        if not call.autocast:
            return format_results(self, call, *self._run(chosen, plans, settings, call, layers))
        call.x, call.states = call.x.to(call.dtype), [state.to(call.dtype) for state in call.states]
        layers = [Weights(*[w if w is None else w.to(call.dtype) for w in layer]) for layer in layers]  # type: ignore[arg-type]
        with torch.autocast(call.x.device.type, enabled=False):
            return format_results(self, call, *self._run(chosen, plans, settings, call, layers))

    def _stack(self, call: Call, first: Weights) -> tuple[Any, ...]:
        """The fields of a `Stack`.

        One function for all layers is less work for the host, and allows a wavefront. But layer by layer, a frozen
        first layer saves nothing, and a hook can offload each layer's saved tensors in turn."""
        dropout = float(self.dropout) if self.training and self.num_layers > 1 else 0.0
        is_split = self.return_state_sequence or dropout > 0
        if self.num_layers > 1 and torch.is_grad_enabled() and not is_split:
            hooked = not torch.compiler.is_compiling() and _compat.autograd.may_hook_saved_tensors()
            is_split = hooked or not (call.x.requires_grad or first.weight_hh.requires_grad)
        sizes = self.num_layers, self.input_size, self.hidden_size, self.proj_size
        has_lengths = call.lengths is not None or call.packed is not None
        gains = self._gains if self.cell_norm is None else (*self._gains, "gain_c")
        return *sizes, gains, call.dtype, has_lengths, dropout, is_split

    def _route(self, call: Call, settings: Settings, layers: list[Weights]) -> tuple[Route, Plans | None]:
        if reason := route.asks_for_loop(self.engine, call.batch, route.MODULE_ENGINES):
            return Route(LOOP, reason), None
        if _compat.modules.is_capturing_a_step() and call.packed is None and call.x.shape[0] == 1:
            return Route(LOOP, "a scan takes this step into its own kernels"), None
        if cause := route.obstacle(call.x.device, call.dtype):
            if self.engine == "triton":
                raise route.refused(self.engine, cause)
            return Route(fallback.backend(self, call), cause), None
        if torch.compiler.is_dynamo_compiling():
            return route.TRACED, None
        T = call.x.shape[0] if call.packed is None else len(call.packed.batch_sizes)
        is_trained = is_differentiated(itertools.chain(*layers, (call.x,), call.states))
        chosen, plans = route.plan_route(stack_program(*settings), T, call.batch, call.x, is_trained)
        plan = next(iter(plans.values())).plans[0] if plans else None
        same_dtype = not call.autocast or call.dtype == torch.float16  # under autocast, cuDNN may pick fp16 regardless
        may_yield = plan and plan.loses_to_cudnn and self.engine == "auto" and same_dtype
        if plan and may_yield and fallback.backend(self, call) == CUDNN:
            size = f"{plan.problem.weight_bytes / 2**20:.3g} MiB of recurrent weights at batch {call.batch}"
            return Route(CUDNN, f"cuDNN is faster than the kernels for {'a single step of ' * (T == 1)}{size}"), None
        return chosen, plans

    def _run(
        self, chosen: Route, plans: Plans | None, settings: Settings, call: Call, layers: list[Weights]
    ) -> tuple[Tensor, list[Tensor]]:
        if chosen.backend == BUILTIN:
            return fallback.run_builtin(self, call, _present(layers))
        (config, stack), x, lengths = settings, call.x, call.lengths
        if call.packed is not None:
            x, lengths, places = unpack(call.packed, x)
        elif lengths is not None:  # a NaN in the padding would reach weight_ih's gradient, as 0 * NaN
            x = torch.where((torch.arange(x.shape[0], device=x.device)[:, None] < lengths)[..., None], x, 0)
        is_regularised = self.training and (self.zoneout > 0 or self.dropconnect > 0)
        directions = [self._regularise(x, weights) if is_regularised else (weights, None) for weights in layers]
        if chosen.backend == LOOP:
            masks = RowMasks(lengths, call.resets)
            y, *states = loop.run_layers(LayerConfig(*config), Stack(*stack).dropout, x, call.states, masks, directions)
        else:
            arguments = [x, *[*call.states, None, None][:2], lengths, call.resets]
            for weights, zoneout_mask in directions:
                arguments += [*weights, zoneout_mask]
            if plans is None:
                y, *states = run_traced(config, stack, arguments)
            else:
                y, *states = executor.run(stack_program(config, stack), plans, arguments, x.shape[0])
        return y if call.packed is None else y.flatten(0, 1).index_select(0, places), states

    def _regularise(self, x: Tensor, weights: Weights) -> Direction:
        """The masks are drawn here, so the kernels and the reference loop get the same ones from one seed."""
        zoneout_mask = None
        if self.zoneout > 0:
            shape = (*x.shape[:2], weights.weight_hh.shape[-1])
            zoneout_mask = x.new_empty(shape, dtype=torch.bool).bernoulli_(1 - self.zoneout)
        if self.dropconnect > 0:
            weights = Weights(weights.weight_ih, functional.dropout(weights.weight_hh, self.dropconnect), *weights[2:])
        return weights, zoneout_mask


@_compat.modules.allow_in_graph
def run_traced(config: tuple[Any, ...], stack: tuple[Any, ...], arguments: list[Any]) -> list[Tensor]:
    """Dynamo keeps this call whole, so it never sees a program. The tracer behind it sees the custom operators."""
    config, stack = (tuple(map(executor.specialised, settings)) for settings in (config, stack))
    return executor.run(stack_program(config, stack), None, arguments, arguments[0].shape[0])


def explain(
    module: Recurrent | Scan,
    input: Any,
    hx: Any = None,
    lengths: Any = None,
    resets: Tensor | None = None,
    *,
    steps: int | None = None,
) -> Route:
    """What `module(input, ...)` would run, as `.backend`, and why, as `.reason`. Nothing is compiled or launched."""
    if isinstance(module, Scan):
        return explain_scan(module, input, hx, lengths, resets, steps)
    if not isinstance(module, Recurrent):
        raise TypeError(
            f"explain takes a module of fastrnn_kernels, got {type(module).__module__}.{type(module).__name__}"
        )
    layers = module._weights_of(module._suffixes())
    call = read_call(module, layers[0].weight_ih, input, hx, lengths, resets)
    return module._route(call, (module._layer_config(), module._stack(call, layers[0])), layers)[0]


def _present(layers: list[Weights]) -> list[Tensor]:
    return [weight for layer in layers for weight in layer if weight is not None]
