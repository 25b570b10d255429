"""Builds a workload from one step of a cell: its seeded tensors, and the reference loop over layers and time."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fastrnn_bench.models.case import Case
from fastrnn_bench.models.definition import NO_PROJECTION, ModelDef, Unsupported
from fastrnn_bench.models.problem import Problem, sequence_model, sizes_of, weights_by_layer
from fastrnn_bench.models.workloads.workload import Workload

Weights = dict[str, Tensor]
States = tuple[Tensor, ...]

# At a gain of 1, a layer-norm LSTM is chaotic: over 100 steps a correct tf32 loop ends 70% away from fp64.
RECURRENT_GAIN = 0.1


@dataclass(frozen=True)
class Cell:
    step: Callable[..., States]  # (weights, x, *states) -> the next states, h first
    gates: int = 1
    states: tuple[str, ...] = ("h",)
    norm_weights: tuple[str, ...] = ()
    diagonal: bool = False  # weight_hh is a vector
    can_project: bool = False  # `step` multiplies h by weight_hr, if there is one

    def workload(self, name: str, baseline: str, **more: Any) -> Workload:
        return Workload(
            name=name,
            outputs=("y", *self.states),
            make_problem=self.make_problem,
            reference=self.reference,
            baseline=baseline,
            **more,
        )

    def make_problem(self, case: Case) -> Problem:
        """Weights as the modules initialise them, and standard-normal inputs, states and output gradient.

        The layer-norm gains vary by a tenth, so that the check notices a gain that is applied in the wrong place.
        """
        if case.proj_size and not self.can_project:
            raise Unsupported(NO_PROJECTION)
        generator = torch.Generator().manual_seed(case.seed)
        T, B, I, H, L = case.seq_len, case.batch, case.input_size, case.hidden_size, case.layers
        D, G, P = 1 + case.bidirectional, self.gates, case.proj_size or H

        def uniform(*shape: int, centre: float = 0, spread: float = H**-0.5) -> Tensor:
            return torch.empty(shape).uniform_(centre - spread, centre + spread, generator=generator).requires_grad_()

        def normal(*shape: int, grad: bool = False) -> Tensor:
            return torch.randn(shape, generator=generator).requires_grad_(grad)

        norm_weights = {
            "gain_ih": partial(uniform, G * H, centre=1, spread=0.1),
            "gain_hh": partial(uniform, G * H, centre=RECURRENT_GAIN, spread=0.1 * RECURRENT_GAIN),
            "gain_c": partial(uniform, H, centre=1, spread=0.1),
            "bias_c": partial(uniform, H),
        }
        weights = {}
        for layer in range(L):
            for suffix in (f"_l{layer}", f"_l{layer}_reverse")[:D]:
                weights[f"weight_ih{suffix}"] = uniform(G * H, D * P if layer else I)
                weights[f"weight_hh{suffix}"] = uniform(H, spread=0.5) if self.diagonal else uniform(G * H, P)
                weights[f"bias_ih{suffix}"] = uniform(G * H)
                weights[f"bias_hh{suffix}"] = uniform(G * H)
                if case.proj_size:
                    weights[f"weight_hr{suffix}"] = uniform(P, H)
                weights |= {kind + suffix: norm_weights[kind]() for kind in self.norm_weights}
        x = normal(T, B, I, grad=case.input_grad)
        states = tuple(normal(L * D, B, P if name == "h" else H, grad=case.state_grad) for name in self.states)
        dy = normal(T, B, D * P)
        return Problem(**sizes_of(case), weights=weights, inputs=(x, as_torch_state(states)), grad_output=dy)

    def reference(self, problem: Problem) -> ModelDef:
        """The reference loop. It supports lengths and zoneout, but not dropout, which is checked at a rate of 0."""
        layers, D = weights_by_layer(problem), 1 + problem.bidirectional

        def forward(x: Tensor, state: Any) -> tuple[Tensor, Any]:
            initial = list(zip(*state, strict=True)) if len(self.states) > 1 else [(h,) for h in state]
            finals = []
            for first in range(0, len(layers), D):
                directions = [
                    self._run_direction(problem, layers[first + d], x, initial[first + d], d == 1) for d in range(D)
                ]
                x = torch.cat([y for y, _ in directions], dim=2)
                finals += [final for _, final in directions]
            return x, as_torch_state(tuple(map(torch.stack, zip(*finals, strict=True))))

        return sequence_model(problem, forward, problem.weights.values())

    def _run_direction(
        self, problem: Problem, w: Weights, x: Tensor, states: States, reverse: bool
    ) -> tuple[Tensor, States]:
        """Runs one layer in one direction."""
        steps, T = x.unbind(), len(x)
        lengths = None if problem.lengths is None else problem.lengths.to(x.device)[:, None]
        zoneout_mask = None
        if problem.zoneout:
            zoneout_mask = x.new_empty((T, *states[0].shape), dtype=torch.bool).bernoulli_(1 - problem.zoneout)
        y = list(steps)
        for t in reversed(range(T)) if reverse else range(T):
            h, *rest = self.step(w, steps[t], *states)
            if zoneout_mask is not None:
                h = torch.where(zoneout_mask[t], h, states[0])
            if lengths is None:
                y[t], states = h, (h, *rest)
            else:
                y[t] = torch.where(t < lengths, h, 0)
                states = tuple(torch.where(t < lengths, *pair) for pair in zip((h, *rest), states, strict=True))
        return torch.stack(y), states


def length_range(seq_len: int) -> tuple[int, int]:
    """The half-open range of lengths from 30% to 99% of `seq_len`."""
    shortest = -(-30 * seq_len // 100)
    return shortest, max(shortest, 99 * seq_len // 100) + 1


def as_torch_state(states: States) -> Any:
    """torch.nn passes an LSTM's states as a tuple, and a single state as a bare tensor."""
    return states if len(states) > 1 else states[0]
