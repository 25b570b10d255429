"""The workload of a registered step: its seeded tensors, and its own loop as reference."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fastrnn_bench.models.case import Case
from fastrnn_bench.models.definition import NO_PROJECTION, ModelDef, Unsupported
from fastrnn_bench.models.precision import PRECISIONS, Precision
from fastrnn_bench.models.problem import CPU, Problem, ScanProblem, copy_of, sizes_of
from fastrnn_bench.models.seeding import seeded
from fastrnn_bench.models.tensors import cast, cast_module, map_tensors, named_tensors, stack, tensors_in, unstack
from fastrnn_bench.models.workloads.thresholds import CloseCalls, MovedThresholds, only_decided
from fastrnn_bench.models.workloads.workload import Workload

CLOSE_CALL_FACTOR = 4  # times the precision's kink margin: how close to a jump a value may fall on either side
MIN_DECIDED = 0.1  # the share of all rows' steps that must come before a close call, for the check to use them alone


@dataclass(frozen=True)
class UserScan:
    name: str
    factory: Callable[[int, int, int, int], Any]  # (T, B, I, H) -> (cell, xs, state)
    reference: Callable[..., Any] | None = None  # (cell, xs, state) -> (ys, state), in place of the loop
    hint: str = ""  # starts the error for a result of the wrong form

    def workload(self) -> Workload:
        return Workload(
            name=self.name,
            outputs=(),
            make_problem=self._make_problem,
            inspect=_find_close_calls,
            reference=self._reference,
            across_thresholds=self._across_thresholds,
            baseline=f"{self.name}_compile",
        )

    def _build(self, case: Case) -> tuple[nn.Module, Any, Any]:
        try:
            built = self.factory(case.seq_len, case.batch, case.input_size, case.hidden_size)
        except NotImplementedError as error:
            raise Unsupported(str(error) or "does not support this case") from error
        if not (isinstance(built, tuple) and len(built) == 3):
            raise TypeError(f"the function of {self.name!r} must return (cell, xs, state), not {_describe(built)}")
        cell, xs, state = built
        if not callable(cell):
            raise TypeError(f"the cell of {self.name!r} must be a module or a function, not {_describe(cell)}")
        if {x.shape[:1] for x in tensors_in(xs)} != {(case.seq_len,)}:
            raise ValueError(f"the xs of {self.name!r} must be tensors of {case.seq_len} steps, not {_describe(xs)}")
        return cell if isinstance(cell, nn.Module) else _FunctionCell(cell), xs, state

    def _new_cell(self, case: Case) -> nn.Module:
        with seeded(CPU, case.seed):
            return self._build(case)[0]

    def _make_problem(self, case: Case) -> Problem:
        """The weights, inputs and states that the user's function draws under the case's seed."""
        if case.layers > 1 or case.bidirectional:
            raise Unsupported("a registered cell runs as one layer in one direction")
        if case.proj_size:
            raise Unsupported(NO_PROJECTION)
        with seeded(CPU, case.seed):
            cell, xs, state = self._build(case)
            in_fp32 = partial(cast, dtype=torch.float32, device=CPU)
            tensors = map_tensors(in_fp32, _own_tensors(cast_module(cell, torch.float32, CPU)))
            xs = map_tensors(lambda x: in_fp32(x).requires_grad_(case.input_grad and _is_inexact(x)), xs)
            state = map_tensors(in_fp32, state)
            y, traits = self._probe(cell, map_tensors(lambda x: x[0], xs), state)
            grad_output = map_tensors(partial(_random_gradient, case.seq_len), y)

        weights = {name: tensor for name, tensor in tensors.items() if tensor.requires_grad}
        dtype = PRECISIONS[case.precision].dtype
        return ScanProblem(
            **sizes_of(case),
            weights=weights,
            inputs=(xs, state),
            grad_output=grad_output,
            new_cell=partial(self._new_cell, case),
            constants={name: cast(tensor, dtype, CPU) for name, tensor in tensors.items() if name not in weights},
            **traits,
        )

    @torch.no_grad()
    def _probe(self, cell: nn.Module, x: Any, state: Any) -> tuple[Any, dict[str, Any]]:
        """Runs one step. Returns its output, and the fields of `ScanProblem` that say what kind of cell this is."""
        stochastic = _draws_random_numbers(cell.train(), x, state)
        if stochastic and _draws_random_numbers(cell.eval(), x, state):
            raise Unsupported("the cell draws random numbers even in eval mode, so it cannot be checked")
        with MovedThresholds() as thresholds:
            result = cell(x, state)

        returns_output = not _is_like(result, state)
        is_pair = isinstance(result, tuple | list) and len(result) == 2
        if returns_output and not (is_pair and _is_like(result[1], state)):
            raise ValueError(
                f"{self.hint}the cell {self.name!r} must return its new state, {_describe(state)}, "
                f"or its output and that state. It returned {_describe(result)}"
            )
        y = _split(result, returns_output)[0]
        is_real = isinstance(y, Tensor) and y.is_floating_point()
        return y, {
            "returns_output": returns_output,
            "stochastic": stochastic,
            "has_thresholds": thresholds.has_kinks or thresholds.has_jumps,
            "has_jumps": thresholds.has_jumps,
            "spiking": thresholds.has_jumps and is_real and torch.allclose(y, (y > 0.5).to(y.dtype), atol=1e-5),
        }

    def _reference(self, problem: ScanProblem, shift: float = 0.0) -> ModelDef:
        """The cell's own loop, or the user's reference. `shift` moves its thresholds."""
        cell = build_cell(problem)

        def step(x: Any, state: Any, unit_shifts: Tensor | None = None) -> tuple[Any, Any]:
            with MovedThresholds(shift, unit_shifts) if unit_shifts is not None else nullcontext():
                return _split(cell(x, state), problem.returns_output)

        def loop(xs: Any, state: Any) -> tuple[Any, Any]:
            ys = []
            for t, x in enumerate(unstack(xs)):
                if problem.spikes is None:
                    y, state = step(x, state)
                else:
                    y, state = _follow_spikes(partial(step, x, state), problem.spikes[t], problem.spike_margin)
                ys.append(y)
            return stack(ys), state

        def forward(xs: Any, state: Any) -> tuple[Any, Any]:
            with (
                _FloatIsDouble() if problem.dtype == torch.float64 else nullcontext(),
                MovedThresholds(shift) if shift else nullcontext(),
            ):
                return self.reference(cell, xs, state) if self.reference and not problem.spiking else loop(xs, state)

        return scan_model(problem, forward, cell)

    def _across_thresholds(self, problem: ScanProblem, margin: float) -> Sequence[Callable[..., ModelDef]]:
        """A spiking cell gets no such allowance, because its reference follows the model's spikes instead."""
        if not problem.has_thresholds or problem.spiking:
            return []
        return [partial(self._reference, shift=shift) for shift in (margin, -margin)]


def build_cell(problem: ScanProblem) -> nn.Module:
    """A new cell with the problem's weights, dtype and device."""
    cell, values = cast_module(problem.new_cell(), problem.dtype, problem.device), problem.weights | problem.constants
    with torch.no_grad():
        for name, tensor in _own_tensors(cell).items():
            tensor.copy_(values[name])
    return cell.train(problem.training)


def scan_model(problem: Problem, forward: Callable[..., Any], cell: nn.Module) -> ModelDef:
    """The definition of a model whose `forward` runs `cell` over the sequence."""
    gradients = named_tensors(problem.grad_output, "y")

    def backward_setup(result: Any) -> tuple[list[Tensor], list[Tensor]]:
        outputs = {name: y for name, y in named_tensors(result[0], "y").items() if y.requires_grad}
        return list(outputs.values()), [gradients[name] for name in outputs]

    params = [cell.get_parameter(name) for name in problem.weights]
    has_gradients = any(tensor.requires_grad for tensor in tensors_in([params, problem.inputs]))
    has_backward = has_gradients and any(map(_is_inexact, gradients.values()))
    return ModelDef(problem.inputs, params, forward, backward_setup, torch.autograd.backward if has_backward else None)


@torch.no_grad()
def _find_close_calls(problem: ScanProblem, precision: Precision) -> Problem:
    """Finds each row's first step at which rounding could decide a jump. No gradient enters the row from there on."""
    if not problem.has_jumps:
        return problem
    exact = copy_of(replace(problem, training=not problem.stochastic), torch.float64, problem.device)
    cell, (xs, state) = build_cell(exact), exact.inputs
    calls, steps = CloseCalls(CLOSE_CALL_FACTOR * precision.kink_margin, problem.batch, problem.device), []
    for x in unstack(xs):
        with _FloatIsDouble(), calls:
            state = _split(cell(x, state), problem.returns_output)[1]
        steps.append(~calls.rows)
    decided = torch.stack(steps)
    if decided.double().mean() < MIN_DECIDED:
        return problem
    grad_output = map_tensors(partial(only_decided, decided=decided), problem.grad_output)
    return replace(problem, decided=decided, grad_output=grad_output, spiking=False)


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


class _FunctionCell(nn.Module):
    def __init__(self, step: Callable[[Any, Any], Any]) -> None:
        super().__init__()
        self.step = step

    def forward(self, x: Any, state: Any) -> Any:
        return self.step(x, state)


class _FloatIsDouble(TorchFunctionMode):
    """Makes `.float()` give fp64. Cells use it on comparisons, and to compute a part in higher precision."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return (Tensor.double if func is Tensor.float else func)(*args, **(kwargs or {}))


def _own_tensors(cell: nn.Module) -> dict[str, Tensor]:
    return dict(cell.named_parameters()) | dict(cell.named_buffers())


def _is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _random_gradient(steps: int, y: Tensor) -> Tensor:
    return torch.randn(steps, *y.shape, dtype=y.dtype) if _is_inexact(y) else y.new_zeros(steps, *y.shape)


def _draws_random_numbers(cell: nn.Module, x: Any, state: Any) -> bool:
    before = torch.get_rng_state()
    cell(x, state)
    return not torch.equal(before, torch.get_rng_state())


def _split(result: Any, returns_output: bool) -> tuple[Any, Any]:
    """A step's output and its new state."""
    return (result[0], result[1]) if returns_output else (next(tensors_in(result)), result)


def _is_like(result: Any, state: Any) -> bool:
    new, old = ({name: t.shape for name, t in named_tensors(value, "").items()} for value in (result, state))
    return new == old


def _describe(value: Any) -> str:
    if isinstance(value, tuple | list):
        return f"({', '.join(map(_describe, value))})"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_describe(item)}" for key, item in value.items()) + "}"
    return str(list(value.shape)) if isinstance(value, Tensor) else f"a {type(value).__name__}"
