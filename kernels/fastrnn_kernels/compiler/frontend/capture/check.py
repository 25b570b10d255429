"""Checks a recorded step against the cell itself: on the same values, both must give the same results and gradients.

The cell runs on stand-ins for its tensors, so no hook is called, and draws from a generator of the check's own.
"""

from __future__ import annotations

import functools
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .... import _compat
from .. import trees
from ..aten import graph
from ..aten.decompositions import DECOMPOSITIONS
from ..aten.graph import Graph, Value
from ..aten.recorder import DRAWS
from ..aten.replay import isolated_autograd
from ..aten.schedule import Schedule
from ..refusal import Refusal, summary
from .eager import Captured
from .layers import SUBSTITUTES
from .watches import Frames, Watch

# Rounding can flip a threshold, or be all that is left of a sum. A misreading shows in every trial.
TRIALS = 3

Results = dict[str, Tensor | None]


def check(
    cell: Callable[..., Any],
    nesting: Any,
    found: Captured,
    step: Graph,
    sequences: Sequence[Tensor],
    states: Sequence[Tensor],
    captured: Sequence[Any],
) -> list[Any]:
    """Raises a `Refusal` that says what differs. If nothing does, sets the capture's watch.

    Returns the reads of the user's backward functions.
    """
    tensors = [x for x in captured if isinstance(x, Tensor)]
    arguments, results = [*step.inputs, *step.states, *step.captured], [*step.outputs, *step.new_states]
    values, schedule = graph.ancestors(results), Schedule(results, arguments)
    # An autograd.Function is applied to the cell's own tensor, where no stand-in can take its place.
    hidden = {x for value in values if value.op == "custom" for x in value.args[1]}.intersection(step.captured)

    def run_cell(given: list[Tensor], as_recorded: bool = False) -> list[Tensor]:
        rows = len(given) - len(tensors)
        with StandIns(tensors, given[rows:], as_recorded):
            output, new_states = trees.call_cell(cell, nesting, given[:rows])
        return [*trees.leaves(output), *new_states]

    def run_recording(given: list[Tensor]) -> list[Tensor]:
        rows = len(given) - len(tensors)
        with torch.autocast(sequences[0].device.type, enabled=False):
            ys = schedule.run(dict(zip(arguments, [*(x[None] for x in given[:rows]), *given[rows:]], strict=True)), 1)
        return [y.reshape(value.shape) for y, value in zip(ys, results, strict=True)]

    def evaluate(run: Callable[[list[Tensor]], list[Tensor]], trial: int) -> tuple[Results, Results]:
        generator = torch.Generator().manual_seed(trial)
        rows = zip([*(x[trial % len(x)] for x in sequences), *states], arguments, strict=False)
        given = [*(_telling(x.detach().to(value.dtype), generator) for x, value in rows), *tensors]
        given = stand_ins_for(given, arguments)
        with refusing_errors("the captured step" if run is run_recording else "the cell"):
            with SameDraws():
                ys = run(given)
            names = _names("output", step.outputs) + _names("new state", step.new_states)
            leaves = {
                f"the gradient of {name}": x
                for name, x, value in zip(_argument_names(step), given, arguments, strict=True)
                if value.differentiable and value not in hidden
            }
            return dict(zip(names, ys, strict=True)), _gradients(ys, leaves, generator)

    with isolated_from_the_call():
        watched = functools.partial(run_cell, as_recorded=True)
        evaluate(watched, 0)  # which may fill a library's caches
        with (frames := Frames()).recording():
            evaluate(watched, 0)
        unguarded = frames.unguarded_reads(found.traced_code)
        everything = Watch([*unguarded, *frames.all_reads()])
        for trial in range(TRIALS):
            pairs = zip(evaluate(run_recording, trial), evaluate(run_cell, trial), strict=True)
            if not everything.holds():
                raise Refusal("the cell changes an object that outlives the step, where Dynamo does not see it")
            differences = [difference for pair in pairs if (difference := _difference(*pair, _tolerance(values)))]
            if not differences:
                found.watch.set(unguarded)
                return frames.backward_reads()
    raise Refusal(f"the captured step differs from the cell in {differences[0]}")


def stand_ins_for(tensors: Sequence[Tensor], values: Sequence[Value]) -> list[Tensor]:
    return [x.detach().requires_grad_(value.differentiable)[...] for x, value in zip(tensors, values, strict=True)]


@contextmanager
def refusing_errors(who: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise Refusal(f"{who} raises {summary(error)} in the check of the capture") from error


@contextmanager
def isolated_from_the_call() -> Iterator[None]:
    with (
        _compat.dynamo.compile_lock(),
        isolated_autograd(torch.is_grad_enabled()),
        torch.autograd.set_multithreading_enabled(False),
        _compat.dynamo.without_validation(),
        _compat.modules.capturing_a_step(),
    ):
        yield


class StandIns(TorchFunctionMode):
    """With `as_recorded`, a library's operator runs the definition that was recorded, and not the GPU's kernel."""

    def __init__(self, tensors: list[Tensor], stand_ins: list[Tensor], as_recorded: bool = False) -> None:
        super().__init__()
        self._as_recorded = as_recorded
        self._stand_ins = dict(zip(map(id, tensors), stand_ins, strict=True))

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "__name__", "") == "_cudnn_rnn_flatten_weight":  # which would move the stand-ins
            return None
        if any(id(x) in self._stand_ins for x in trees.leaves((args, kwargs))):
            args, kwargs = trees.map_leaves(lambda x: self._stand_ins.get(id(x), x), (args, kwargs))
        if self._as_recorded:
            function = _compat.dynamo.definition_for_autograd(function) or function
        if function not in SUBSTITUTES or torch.is_autocast_enabled("cuda") or not torch.backends.cudnn.enabled:
            return function(*args, **kwargs or {})
        # cuDNN rounds to TF32 and draws its own dropout. But under autocast, it decides the results' dtype.
        torch.backends.cudnn.enabled = False
        try:
            return function(*args, **kwargs or {})
        finally:
            torch.backends.cudnn.enabled = True


class SameDraws(_compat.dynamo.DispatchMode):
    """A draw's numbers depend only on its distribution and its size, and not on its place among the others."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = op.__name__.partition(".")[0], kwargs or {}
        if torch.Tag.nondeterministic_seeded not in op.tags or name == "_cudnn_rnn":
            return op(*args, **kwargs)
        kwargs.pop("generator", None)
        with self:
            if (result := DECOMPOSITIONS.get(name, op.decompose)(*args, **kwargs)) is not NotImplemented:
                return result
            if name in DRAWS:
                empty: Any = torch.empty_like if name.endswith("_like") else torch.empty
                return getattr(empty(*args, **kwargs), DRAWS[name])()
        numbers = torch.empty(args[0].shape, dtype=args[0].dtype, device="cpu")
        return args[0].copy_(getattr(numbers, name)(*args[1:], generator=torch.Generator().manual_seed(0)))


def _telling(row: Tensor, generator: torch.Generator) -> Tensor:
    """The call's own values, since any others may be no valid index. But zeros would hide most mistakes."""
    if row.is_floating_point() and not row.any():
        return (0.9 * torch.rand(row.shape, generator=generator, device="cpu")).to(row)
    return row.clone(memory_format=torch.contiguous_format)


def _gradients(ys: list[Tensor], leaves: dict[str, Tensor], generator: torch.Generator) -> Results:
    ys = [y for y in ys if y.requires_grad]
    if not ys or not leaves:
        return {}
    arriving = [torch.randn(y.shape, generator=generator, device="cpu").to(y) for y in ys]
    with torch.autocast(ys[0].device.type, enabled=False):
        found = torch.autograd.grad(ys, list(leaves.values()), arriving, allow_unused=True)
    return dict(zip(leaves, found, strict=True))


def _names(what: str, values: Sequence[Value]) -> list[str]:
    return [f"{what} {position} {list(value.shape)}" for position, value in enumerate(values)]


def _argument_names(step: Graph) -> list[str]:
    return _names("input", step.inputs) + _names("state", step.states) + _names("captured tensor", step.captured)


def _tolerance(values: list[Value]) -> float:
    """Two thirds of the digits of the step's narrowest dtype. A GPU's fused operators round less often than ours."""
    dtypes = {
        torch.float64,
        *(value.dtype for value in values if value.dtype.is_floating_point or value.dtype.is_complex),
    }
    is_tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32" or any("convolution" in x.name for x in values)
    if is_tf32 and any(value.device.type == "cuda" for value in values):
        dtypes.add(torch.float16)  # which has as many digits
    return max(torch.finfo(dtype).eps for dtype in dtypes) ** (2 / 3)


def _difference(ours: Results, cells: Results, tolerance: float) -> str:
    """The first result whose mean error is large beside its own size and the others', with how it differs."""

    def kind(x: Tensor | None) -> str:
        return "None" if x is None else f"{list(x.shape)} of {x.dtype} on {x.device}, requires_grad={x.requires_grad}"

    def wide(x: Tensor) -> Tensor:
        return x.detach().to_dense().to(torch.promote_types(x.dtype, torch.float32))

    def size(x: Tensor) -> float:
        return x.nan_to_num(0, 0, 0).abs().sum().item() / max(x.numel(), 1)

    sizes = {name: size(wide(x)) for name, x in cells.items() if x is not None}
    for name, theirs in cells.items():
        mine = ours.get(name)
        if kind(mine) != kind(theirs):
            return f"{name}, which is {kind(mine)} and should be {kind(theirs)}"
        if mine is not None and theirs is not None:
            if not torch.equal(mine.to_dense().isfinite(), theirs.to_dense().isfinite()):
                return f"where {name} is finite"
            if (error := size(wide(mine) - wide(theirs))) > tolerance * (
                sizes[name] + statistics.median_low(sizes.values())
            ):
                return f"{name}, by {error:.1e} where that is about {sizes[name]:.1e}"
    return ""
