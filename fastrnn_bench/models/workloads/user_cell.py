"""Builds a workload from a cell that `register_cell` was given: its seeded tensors, and its own loop as reference."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fastrnn_bench.models.case import Case
from fastrnn_bench.models.definition import NO_PROJECTION, ModelDef, Unsupported
from fastrnn_bench.models.precision import PRECISIONS
from fastrnn_bench.models.problem import CellProblem, Problem, sequence_model
from fastrnn_bench.models.workloads.recurrence import as_torch_state, cpu_problem
from fastrnn_bench.models.workloads.thresholds import MovedThresholds
from fastrnn_bench.models.workloads.workload import Workload

CellFactory = Callable[[int, int], nn.Module]  # its arguments are the input size and the hidden size


@dataclass(frozen=True)
class UserCell:
    name: str
    factory: CellFactory
    states: int

    def workload(self, baseline: str) -> Workload:
        states = ["h"] if self.states == 1 else [f"state[{index}]" for index in range(self.states)]
        return Workload(
            name=self.name,
            outputs=("y", *states),
            make_problem=self._make_problem,
            reference=self._reference,
            across_thresholds=self._across_thresholds,
            baseline=baseline,
        )

    def build(self, problem: Problem) -> nn.Module:
        """A new cell with the problem's weights, dtype and device."""
        assert isinstance(problem, CellProblem), "a cell's models get the problem of its workload"
        cell = self._new_cell(problem.input_size, problem.hidden_size).to(problem.device, problem.dtype)
        values = problem.weights | problem.constants
        with torch.no_grad():
            for name, tensor in _named_tensors(cell).items():
                tensor.copy_(values[name])
        return cell.train(problem.training)

    def _new_cell(self, input_size: int, hidden_size: int) -> nn.Module:
        try:
            cell = self.factory(input_size, hidden_size)
        except NotImplementedError as error:
            raise Unsupported(str(error) or "does not support this case") from error
        if not isinstance(cell, nn.Module):
            raise TypeError(f"the cell {self.name!r} must be an nn.Module, not a {type(cell).__name__}")
        return cell

    def _make_problem(self, case: Case) -> Problem:
        """The weights that the cell gives itself under the case's seed, and seeded inputs.

        The initial states are uniform in [0, 1), which is valid for a normaliser or a probability too. They always get
        gradients. That makes the first step like all others, so torch.compile needs only one graph.
        """
        if case.layers > 1 or case.bidirectional:
            raise Unsupported("a registered cell runs as one layer in one direction")
        if case.proj_size:
            raise Unsupported(NO_PROJECTION)
        T, B, I, H = case.seq_len, case.batch, case.input_size, case.hidden_size
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(case.seed)
            cell = self._new_cell(I, H).to("cpu", torch.float32)
            tensors = {
                name: t.detach().clone().requires_grad_(t.requires_grad) for name, t in _named_tensors(cell).items()
            }
            x = torch.randn(T, B, I, requires_grad=case.input_grad)
            state = as_torch_state(tuple(torch.rand(B, H, requires_grad=True) for _ in range(self.states)))
            y, traits = self._probe(cell, x[0], state)
            grad_output = torch.randn(T, *y.shape)

        weights = {name: tensor for name, tensor in tensors.items() if tensor.requires_grad}
        constants = {
            name: tensor.to(PRECISIONS[case.precision].dtype) if tensor.is_floating_point() else tensor
            for name, tensor in tensors.items()
            if name not in weights
        }
        return CellProblem(**vars(cpu_problem(case, weights, (x, state), grad_output)), constants=constants, **traits)

    @torch.no_grad()
    def _probe(self, cell: nn.Module, x: Tensor, state: Any) -> tuple[Tensor, dict[str, Any]]:
        """Runs one step. Returns its output, and the fields of `CellProblem` that say what kind of cell this is."""
        stochastic = _draws_random_numbers(cell.train(), x, state)
        if stochastic and _draws_random_numbers(cell.eval(), x, state):
            raise Unsupported("the cell draws random numbers even in eval mode, so it cannot be checked")
        with MovedThresholds() as thresholds:
            result = cell(x, state)

        returns_output = not _is_like(result, state)
        if returns_output and not _is_output_and_state(result, state):
            raise ValueError(
                f"with states={self.states}, the cell {self.name!r} must return its new state, {_describe(state)}, "
                f"or one output tensor and that state. It returned {_describe(result)}"
            )
        y = _split(result, returns_output)[0]
        is_binary = torch.allclose(y, (y > 0.5).to(y.dtype), atol=1e-5)
        return y, {
            "returns_output": returns_output,
            "stochastic": stochastic,
            "has_thresholds": thresholds.seen,
            "spiking": thresholds.seen and is_binary,
        }

    def _reference(self, problem: Problem, shift: float = 0.0) -> ModelDef:
        """The cell's own loop. `shift` moves its thresholds."""
        assert isinstance(problem, CellProblem), "a cell's reference gets the problem of its workload"
        cell = self.build(problem)

        def step(x: Tensor, state: Any, unit_shifts: Tensor | None = None) -> tuple[Tensor, Any]:
            with MovedThresholds(shift, unit_shifts) if shift or unit_shifts is not None else nullcontext():
                return _split(cell(x, state), problem.returns_output)

        def forward(xs: Tensor, state: Any) -> tuple[Tensor, Any]:
            ys = []
            with _FloatIsDouble() if problem.dtype == torch.float64 else nullcontext():
                for t, x in enumerate(xs):
                    if problem.spikes is None:
                        y, state = step(x, state)
                    else:
                        y, state = _follow_spikes(partial(step, x, state), problem.spikes[t], problem.spike_margin)
                    ys.append(y)
            return torch.stack(ys), state

        return cell_model(problem, forward, cell)

    def _across_thresholds(self, problem: Problem, margin: float) -> Sequence[Callable[[Problem], ModelDef]]:
        """A spiking cell gets no such allowance, because its reference follows the model's spikes instead."""
        assert isinstance(problem, CellProblem), "a cell's reference gets the problem of its workload"
        if not problem.has_thresholds or problem.spiking:
            return []
        return [partial(self._reference, shift=shift) for shift in (margin, -margin)]


def cell_model(problem: Problem, forward: Callable[..., Any], cell: nn.Module) -> ModelDef:
    """The definition of a model whose `forward` runs `cell` over the sequence."""
    return sequence_model(problem, forward, [cell.get_parameter(name) for name in problem.weights])


def _follow_spikes(step: Callable[..., tuple[Tensor, Any]], spikes: Tensor, margin: float) -> tuple[Tensor, Any]:
    """Runs a step so that its output is `spikes`, as far as moving a unit's threshold by `margin` can achieve that."""
    y, state = step()
    unit_shifts = torch.zeros_like(spikes, dtype=torch.float64)
    for direction in (1, -1):  # a larger argument usually makes a spike, but a cell may compare the other way round
        differs = (y > 0.5) != spikes
        if not differs.any():
            break
        unit_shifts = torch.where(differs, torch.where(spikes, direction, -direction) * margin, unit_shifts)
        y, state = step(unit_shifts)
    return y, state


class _FloatIsDouble(TorchFunctionMode):
    """Makes `.float()` give fp64. Cells use it on comparisons, and to compute a part in higher precision."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return (Tensor.double if func is Tensor.float else func)(*args, **(kwargs or {}))


def _named_tensors(cell: nn.Module) -> dict[str, Tensor]:
    return dict(cell.named_parameters()) | dict(cell.named_buffers())


def _draws_random_numbers(cell: nn.Module, x: Tensor, state: Any) -> bool:
    before = torch.get_rng_state()
    cell(x, state)
    return not torch.equal(before, torch.get_rng_state())


def _split(result: Any, returns_output: bool) -> tuple[Tensor, Any]:
    """A step's output and its new state."""
    if returns_output:
        return result[0], result[1]
    return result if isinstance(result, Tensor) else result[0], result


def _is_like(result: Any, state: Any) -> bool:
    if isinstance(state, Tensor):
        return isinstance(result, Tensor) and result.shape == state.shape
    return isinstance(result, tuple | list) and len(result) == len(state) and all(map(_is_like, result, state))


def _is_output_and_state(result: Any, state: Any) -> bool:
    is_pair = isinstance(result, tuple | list) and len(result) == 2
    return is_pair and isinstance(result[0], Tensor) and _is_like(result[1], state)


def _describe(value: Any) -> str:
    if isinstance(value, tuple | list):
        return f"({', '.join(map(_describe, value))})"
    return str(list(value.shape)) if isinstance(value, Tensor) else f"a {type(value).__name__}"
