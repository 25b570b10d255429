"""Runs a module's call: through the kernels, through torch's own operator, or as the reference loop."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .. import _compat, executor
from ..arguments import RowMasks
from ..cells.setup import Setup, cached_setup, settings_of, setup_of
from ..cells.stack import stack_program
from ..compiler.program import Program
from ..executor.function import is_differentiated
from ..executor.operators import is_traced
from ..planning.chains import Plans, conditions
from ..planning.lengths import planned_steps
from . import fallback, loop, repeated, route
from .base import RecurrentBase
from .call import Call, format_results, read_call, unpack
from .route import BUILTIN, CUDNN, LOOP, Route
from .scan import Scan, explain_scan

RunKernels = Callable[[list[Any], int], list[Tensor]]  # takes the arguments of a `stack_program`, and T


@dataclass(slots=True)
class _Planned:
    program: Program
    plans: Plans | None  # a traced call has none
    is_trained: bool

    def __call__(self, arguments: list[Any], T: int) -> list[Tensor]:
        return executor.run(self.program, self.plans, arguments, T)


class Recurrent(RecurrentBase):
    def forward(self, input: Any, hx: Any = None, lengths: Any = None, resets: Tensor | None = None) -> tuple[Any, Any]:
        """As torch.nn's modules, and optionally:

        lengths: B integers. Past its length a sequence outputs zeros and keeps its state; the reverse direction
            starts there.
        resets: bool, the input's shape without its last axis. Every layer's state is zeroed before such a step.
        """
        setup = setup_of(self)
        weights = setup.weights_of(self)
        may_repeat = lengths is None and resets is None
        if may_repeat and (results := repeated.run(self, setup, weights, input, hx)):
            return results
        call = read_call(self, setup, weights[0], input, hx, lengths, resets)
        chosen, run_kernels = self._route(setup, call, weights)
        route.record(chosen)
        if run_kernels is None and chosen.backend != LOOP:
            if _compat.autograd.is_jit_tracing():  # torch's own code freezes neither T nor B
                return super().forward(input, hx)
            if torch.compiler.is_dynamo_compiling() and not _compat.autograd.is_exporting():
                # The graph breaks, as it does at torch's own module.
                return torch.compiler.disable(Recurrent.forward)(self, input, hx)
            if chosen.backend == CUDNN:  # which casts for autocast by itself
                weights = _compat.modules.flattened_weights(self) or weights
                return format_results(self, call, *fallback.run_builtin(self, call, weights))
        setup.check(weights, call.device)
        if not call.autocast:
            if may_repeat and isinstance(run_kernels, _Planned) and run_kernels.plans and _is_plain(self, setup, call):
                repeated.remember(self, setup, weights, input, hx, run_kernels.program, run_kernels.is_trained)
            return format_results(self, call, *self._run(chosen, run_kernels, setup, call, weights))
        call.x, call.states = call.x.to(call.dtype), [state.to(call.dtype) for state in call.states]
        weights = [weight.to(call.dtype) for weight in weights]
        with torch.autocast(call.device.type, enabled=False):
            return format_results(self, call, *self._run(chosen, run_kernels, setup, call, weights))

    def _route(self, setup: Setup, call: Call, weights: list[Tensor]) -> tuple[Route, RunKernels | None]:
        engine = self.engine
        route.check_engine(engine)
        if reason := route.asks_for_loop(engine, call.batch):
            return Route(LOOP, reason), None
        if call.steps == 1 and call.packed is None and _compat.modules.is_capturing_a_step():
            return Route(LOOP, "a scan takes this step into its own kernels"), None
        if cause := route.obstacle(call.device, call.dtype):
            if engine == "triton":
                raise route.refused(engine, cause)
            return Route(fallback.backend(self, call), cause), None
        has_lengths = call.lengths is not None or call.packed is not None
        is_split = setup.is_split or (setup.layers > 1 and _gains_from_splitting(call, weights))
        kind = call.dtype, has_lengths, is_split
        if torch.compiler.is_dynamo_compiling():
            return route.TRACED, lambda arguments, T: run_traced(settings_of(self), kind, arguments)
        program, is_trained = stack_program(setup, *kind), is_differentiated([*weights, call.x, *call.states])
        now = (
            None
            if is_traced(call.x)
            else conditions(program, planned_steps(call.steps), call.batch, call.x, is_trained)
        )
        chosen, plans = route.plan_route(program, now)
        plan = plans[program.chains[0]].plans[0] if plans else None
        same_dtype = not call.autocast or call.dtype == torch.float16  # under autocast, cuDNN may pick fp16 regardless
        if plan and plan.loses_to_cudnn and engine == "auto" and same_dtype and fallback.backend(self, call) == CUDNN:
            size = f"{plan.problem.weight_bytes / 2**20:.3g} MiB of recurrent weights at batch {call.batch}"
            reason = f"cuDNN is faster than the kernels for {'a single step of ' * (call.steps == 1)}{size}"
            return Route(CUDNN, reason), None
        return chosen, _Planned(program, plans, is_trained)

    def _run(
        self, chosen: Route, run_kernels: RunKernels | None, setup: Setup, call: Call, weights: list[Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        if chosen.backend == BUILTIN:
            return fallback.run_builtin(self, call, weights)
        x, lengths = call.x, call.lengths
        if call.packed is not None:
            x, lengths, places = unpack(call.packed, x, call.batch)
        elif lengths is not None:  # a NaN in the padding would reach weight_ih's gradient, as 0 * NaN
            x = torch.where((torch.arange(x.shape[0], device=x.device)[:, None] < lengths)[..., None], x, 0)
        # The masks are drawn here, so the kernels and the reference loop get the same ones from one seed.
        zoneout_masks = []
        if _draws_masks(self, setup):
            for index in range(1, len(weights), len(setup.kinds)):  # of each weight_hh
                if setup.config.has_zoneout_mask:
                    mask = x.new_empty((call.steps, call.batch, setup.state_widths[0]), dtype=torch.bool)
                    zoneout_masks.append(mask.bernoulli_(1 - self.zoneout))
                if self.dropconnect > 0:
                    weights[index] = functional.dropout(weights[index], self.dropconnect)
        if run_kernels is None:
            y, *states = loop.run_layers(setup, x, call.states, RowMasks(lengths, call.resets), weights, zoneout_masks)
        else:
            first_states = [*call.states, None, None][:2]
            y, *states = run_kernels([x, *first_states, lengths, call.resets, *weights, *zoneout_masks], call.steps)
        return y if call.packed is None else y.flatten(0, 1).index_select(0, places), states


def _draws_masks(module: Recurrent, setup: Setup) -> bool:
    return setup.config.has_zoneout_mask or (module.training and module.dropconnect > 0)


def _is_plain(module: Recurrent, setup: Setup, call: Call) -> bool:
    """Whether the program takes and returns the caller's tensors as they are, transposed or unpacked."""
    return call.batched and not _draws_masks(module, setup) and not setup.config.outputs_every_state


def _gains_from_splitting(call: Call, weights: list[Tensor]) -> bool:
    """One function for all layers is less work for the host, and allows a wavefront. But layer by layer, a frozen
    first layer saves nothing, and a hook can offload each layer's saved tensors in turn."""
    if not torch.is_grad_enabled():
        return False
    hooked = not torch.compiler.is_compiling() and _compat.autograd.may_hook_saved_tensors()
    return hooked or not (call.x.requires_grad or weights[1].requires_grad)


@_compat.modules.allow_in_graph
def run_traced(settings: tuple[Any, ...], kind: tuple[Any, ...], arguments: list[Any]) -> list[Tensor]:
    """Dynamo keeps this call whole, so it never sees a program. The tracer behind it sees the custom operators."""
    setup = cached_setup(*map(executor.specialised, settings))
    return executor.run(stack_program(setup, *kind), None, arguments, arguments[0].shape[0])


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
    setup = setup_of(module)
    weights = setup.weights_of(module)
    return module._route(setup, read_call(module, setup, weights[0], input, hx, lengths, resets), weights)[0]
