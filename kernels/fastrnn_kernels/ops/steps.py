"""Any step of the IR over a whole sequence, as one differentiable function. This is what `scan` calls.

Each pass takes its tensors as one flat list, which starts with the `Arguments`. The forward pass returns the outputs
and the last states, and then the sequences that it saves. The backward pass takes those next, and then the gradients
of the outputs and of the last states.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _compat
from ..arguments import RowMasks, contiguous
from ..compiler import interpreter, ir
from ..compiler.backend import CELLS_BY_DIGEST, Cell, Signature, compile_cell, detach_unused, unsupported
from ..device.spec import Problem
from ..engines.engine import DirectionArgs, Plan
from ..planning import planner
from ..runtime import prepared
from ..runtime.prepared import Build, PassBuilder, Refs
from . import boundary, buffers
from .boundary import Tensors, with_placeholders, without_placeholders
from .weight_gradients import matrix_gradient, param_gradients

_cells: weakref.WeakKeyDictionary[ir.Step, dict[Signature, Cell]] = weakref.WeakKeyDictionary()
_pruned_steps: weakref.WeakKeyDictionary[ir.Step, dict[tuple[bool, ...], ir.Step | None]] = weakref.WeakKeyDictionary()


class Arguments(NamedTuple):
    states: Sequence[Any]
    masks: Sequence[Any]
    inputs: Sequence[Any]
    params: Sequence[Any]
    matrices: Sequence[Any]

    @staticmethod
    def of(cell: Cell, flat: Sequence[Any]) -> Arguments:
        """Cuts them from the start of a flat list."""
        signature, parts, start = cell.signature, [], 0
        for size in len(signature.first_states), 2, len(signature.inputs), len(signature.params), len(cell.products):
            parts.append(flat[start : start + size])
            start += size
        return Arguments(*parts)

    def flat(self) -> list[Any]:
        return [tensor for part in self for tensor in part]


def run_steps(
    step: ir.Step,
    inputs: Sequence[Tensor],
    params: Sequence[Tensor],
    weights: Sequence[Tensor],
    states: Sequence[Tensor],
    *,
    T: int,
    dtype: torch.dtype,
    lengths: Tensor | None = None,
    resets: Tensor | None = None,
    reverse: bool = False,
    output_dtypes: Sequence[torch.dtype],
    state_dtypes: Sequence[torch.dtype],
) -> tuple[list[Tensor], list[Tensor]]:
    """Computes what `interpreter.run_steps` does."""
    matrices = [weight if weight.dtype == dtype else weight.to(dtype) for weight in weights]
    tensors: list[Any] = contiguous(Arguments(states, (lengths, resets), inputs, params, matrices).flat())
    save = boundary.is_differentiated(tensors)
    signature = Signature(
        dtype,
        inputs=tuple([x.dtype for x in inputs]),
        params=tuple([x.dtype for x in params]),
        first_states=tuple([x.dtype for x in states]),
        last_states=tuple(state_dtypes),
        outputs=tuple(output_dtypes),
        input_needs_grad=tuple([save and x.requires_grad for x in inputs]),
        param_needs_grad=tuple([save and x.requires_grad for x in params]),
    )
    cell = _compiled(step, signature)
    # Without a plan, both passes go through the custom operators below, which make one when they run.
    plan = None if any(map(boundary.is_traced, (*states, *inputs))) else _plan(cell, T, states[0])
    if save:
        results = FusedSteps.apply(step, cell, plan, T, reverse, *tensors)
    else:
        results = _forward(cell, plan, T, reverse, False, tensors)
    return list(results[: len(step.outputs)]), list(results[len(step.outputs) :])


def explain_steps(step: ir.Step, B: int, dtype: torch.dtype, device: torch.device) -> tuple[str | None, str]:
    """The backend that would run the step and the reason, or None and the reason why none can."""
    if cause := unsupported(step):
        return None, cause
    problem = Problem(_typical_cell(step, dtype), planner.precision(dtype, device.type == "cuda", of_matmul=True))
    plan = planner.plan(problem, 100, B, device)  # for a typical length
    return plan.backend, plan.reason


def kernel_source(step: ir.Step, dtype: torch.dtype) -> str:
    """The Triton functions that are generated for the step."""
    return _typical_cell(step, dtype).source


class FusedSteps(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, step: ir.Step, cell: Cell, plan: Plan | None, T: int, reverse: bool, *tensors: Any) -> Any:
        results = _forward(cell, plan, T, reverse, True, list(tensors))
        count = len(step.outputs) + len(step.new_states)
        ctx.settings = step, cell, plan, T, reverse
        ctx.save_for_backward(*tensors, *results[count:])
        if plan is not None:
            ctx.set_materialize_grads(False)
        return tuple(results[:count])

    @staticmethod
    def backward(ctx: Any, *d_results: Tensor | None) -> tuple[Tensor | None, ...]:
        (step, cell, plan, T, reverse), needed = ctx.settings, ctx.needs_input_grad[len(ctx.settings) :]
        saved: list[Any] = [*ctx.saved_tensors, *d_results]
        if boundary.needs_loop(d_results):
            as_loop = partial(_run_again, interpreter.run_steps, step, cell, T, reverse)
            gradients = boundary.gradients_by_loop(as_loop, saved[: len(needed)], needed, d_results)
        elif (pruned := _pruned(step, tuple([d is not None for d in d_results]))) is not None:
            again = partial(_run_again, run_steps, pruned, cell, T, reverse)
            gradients = boundary.gradients_by_loop(again, saved[: len(needed)], needed, d_results)
        elif plan is None or boundary.is_traced(saved[0]):
            gradients = without_placeholders(_backward_op(saved, cell.digest, T, reverse, list(needed)))
        else:
            _compat.autograd.release_saved_tensors(ctx)  # unless the graph is retained, only `saved` holds them now
            saved, in_place = contiguous(saved), not _compat.autograd.graph_is_retained()
            gradients = _run(_build_backward, plan, saved, T, reverse, needed, in_place)
        return *[None] * len(ctx.settings), *gradients


def _compiled(step: ir.Step, signature: Signature) -> Cell:
    cells = _cells.setdefault(step, {})
    if signature not in cells:
        cells[signature] = compile_cell(step, signature)
    return cells[signature]


def _typical_cell(step: ir.Step, dtype: torch.dtype) -> Cell:
    """The cell for tensors of one dtype. All need a gradient, except for the inputs that are columns, such as masks."""
    inputs, params = (tuple(torch.bool if x.is_bool else dtype for x in specs) for specs in (step.inputs, step.params))
    states, outputs = (dtype,) * len(step.new_states), (dtype,) * len(step.outputs)
    needs_grad = tuple(x.width > 0 and not x.is_bool for x in step.inputs), tuple(not x.is_bool for x in step.params)
    return _compiled(step, Signature(dtype, inputs, params, states, states, outputs, *needs_grad))


def _plan(cell: Cell, T: int, state: Tensor) -> Plan:
    precision = planner.precision(cell.signature.dtype, state.is_cuda, of_matmul=True)
    return planner.plan(Problem(cell, precision), T, state.shape[0], state.device)


def _pruned(step: ir.Step, used: tuple[bool, ...]) -> ir.Step | None:
    known = _pruned_steps.setdefault(step, {})
    if used not in known:
        known[used] = detach_unused(step, used)
    return known[used]


def _run_again(
    run: Callable[..., Any], step: ir.Step, cell: Cell, T: int, reverse: bool, tensors: list[Any]
) -> Tensors:
    """Repeats the forward pass of `cell` with `run_steps`, which is this module's or the interpreter's."""
    (states, (lengths, resets), inputs, params, matrices), signature = Arguments.of(cell, tensors), cell.signature
    outputs, last_states = run(
        step, inputs, params, matrices, states, T=T, dtype=signature.dtype, lengths=lengths, resets=resets,
        reverse=reverse, output_dtypes=signature.outputs, state_dtypes=signature.last_states,
    )  # fmt: skip
    return [*outputs, *last_states]


def _forward(cell: Cell, plan: Plan | None, T: int, reverse: bool, save: bool, tensors: list[Any]) -> list[Any]:
    if plan is None:
        return without_placeholders(_forward_op(tensors, cell.digest, T, reverse, save))
    return _run(_build_forward, plan, tensors, T, reverse, save)


def _run(build: Build, plan: Plan, tensors: list[Any], T: int, *settings: Hashable) -> list[Any]:
    """`tensors` is emptied, so that the backward pass can free what was saved."""
    return prepared.run(build, (plan, tensors[0].shape[0], *settings), tensors, T)


def _build_forward(builder: PassBuilder, plan: Plan, B: int, reverse: bool, save: bool) -> Refs:
    cell = plan.problem.cell
    given, (output_rows, state_rows) = Arguments.of(cell, builder.inputs), _result_rows(cell)
    outputs = [builder.sequence(B, width, dtype) for width, dtype in output_rows]
    last_states = [builder.empty((B, width), dtype) for width, dtype in state_rows]
    sequences = buffers.new_sequences(builder, plan.forward, B, save)
    args = _direction_args(given, reverse, sequences, outputs, given.states, last_states)
    plan.engine.build_forward(builder, plan.forward, B, [args], save)
    return [*outputs, *last_states, *(sequences if save else [])]


def _build_backward(
    builder: PassBuilder, plan: Plan, B: int, reverse: bool, needed: Sequence[bool], in_place: bool
) -> Refs:
    problem, cell, flat = plan.problem, plan.problem.cell, builder.inputs
    given, needs, states = Arguments.of(cell, flat), Arguments.of(cell, needed), len(cell.states.items)
    end = len(flat) - states - len(cell.outputs.items)
    rows = zip(cell.states.items, cell.signature.first_states, needs.states, strict=True)
    d_states = [builder.empty((B, slot.width), dtype) if need else None for slot, dtype, need in rows]
    args = _direction_args(given, reverse, flat[len(needed) : end], flat[end:-states], flat[-states:], d_states)
    gradients = buffers.new_gradients(builder, cell, args.sequences, B, in_place)
    plan.engine.build_backward(builder, plan.backward, B, [args], [gradients])
    places: Any = cell.input_gradients
    d_inputs = [gradients.sequences[n] if need else None for n, need in zip(places, needs.inputs, strict=True)]
    d_params = param_gradients(builder, problem, gradients.sums, needs.params, B)
    d_matrices = [
        matrix_gradient(builder, problem, product, gradients, args.sequences[product.sequence], B) if need else None
        for product, need in zip(cell.products, needs.matrices, strict=True)
    ]
    return Arguments(d_states, (None, None), d_inputs, d_params, d_matrices).flat()


def _direction_args(
    given: Arguments, reverse: bool, sequences: Refs, outputs: Refs, entering: Refs, leaving: Refs
) -> DirectionArgs:
    sequences, masks = [*given.inputs, *sequences], RowMasks(*given.masks)
    return DirectionArgs(int(reverse), sequences, outputs, given.params, given.matrices, masks, entering, leaving)


def _result_rows(cell: Cell) -> list[list[tuple[int, torch.dtype]]]:
    """The width and the dtype of each output, and those of each last state."""
    kinds = (cell.outputs, cell.signature.outputs), (cell.states, cell.signature.last_states)
    return [list(zip([slot.width for slot in slots.items], dtypes, strict=True)) for slots, dtypes in kinds]


_SETTINGS = "Tensor?[] tensors, str cell, SymInt T, bool reverse"


@torch.library.custom_op(
    "fastrnn_kernels::steps_forward", mutates_args=(), schema=f"({_SETTINGS}, bool save) -> Tensor[]"
)
def _forward_op(tensors: Sequence[Any], cell: str, T: int, reverse: bool, save: bool) -> list[Tensor]:
    plan = _plan(CELLS_BY_DIGEST[cell], T, tensors[0])
    return with_placeholders(_run(_build_forward, plan, contiguous(tensors), T, reverse, save), tensors[0])


@_forward_op.register_fake
def _(tensors: Sequence[Any], digest: str, T: int, reverse: bool, save: bool) -> list[Tensor]:
    cell, like = CELLS_BY_DIGEST[digest], tensors[0]
    B, (output_rows, state_rows) = like.shape[0], _result_rows(cell)
    outputs = [like.new_empty(T, B, width, dtype=dtype) for width, dtype in output_rows]
    last_states = [like.new_empty(B, width, dtype=dtype) for width, dtype in state_rows]
    sequences = buffers.fake_sequences(cell, like, T, B) if save else []
    return with_placeholders([*outputs, *last_states, *sequences], like)


@torch.library.custom_op(
    "fastrnn_kernels::steps_backward", mutates_args=(), schema=f"({_SETTINGS}, bool[] needed) -> Tensor[]"
)
def _backward_op(tensors: Sequence[Any], cell: str, T: int, reverse: bool, needed: Sequence[bool]) -> list[Tensor]:
    plan = _plan(CELLS_BY_DIGEST[cell], T, tensors[0])
    gradients = _run(_build_backward, plan, contiguous(tensors), T, reverse, tuple(needed), False)
    return with_placeholders(gradients, tensors[0])


@_backward_op.register_fake
def _(tensors: Sequence[Any], cell: str, T: int, reverse: bool, needed: Sequence[bool]) -> list[Tensor]:
    gradients = [x.new_empty(x.shape) if need else None for x, need in zip(tensors, needed, strict=False)]
    return with_placeholders(gradients, tensors[0])
