"""The ways to run a registered step over its sequence."""

import inspect
from typing import Any

import torch
from torch import Tensor

from fastrnn_bench import _compat
from fastrnn_bench.errors import one_line
from fastrnn_bench.models.building import compiled, skipped_on
from fastrnn_bench.models.definition import ModelDef, Unsupported
from fastrnn_bench.models.loops.user_cell import StepLoop, output_and_state, typed_loop_class
from fastrnn_bench.models.problem import ScanProblem
from fastrnn_bench.models.tensors import map_tensors, tensors_in
from fastrnn_bench.models.workloads.user_scan import build_cell, scan_model

MAX_LOOP_STEPS = 10_000  # a step takes the host 0.1 to 1 ms, and a row needs about ten iterations
READS_THE_STEP = "its loop reads the step's index on the host"


def python_loop(problem: ScanProblem) -> ModelDef:
    """The cell in a Python loop."""
    _refuse_a_long_loop(problem)
    cell = build_cell(problem)
    return scan_model(problem, StepLoop(cell, problem.returns_output), cell)


def scripted_loop(problem: ScanProblem) -> ModelDef:
    """The cell and its loop in TorchScript."""
    _refuse_a_long_loop(problem)
    cell, states = build_cell(problem), len(list(tensors_in(problem.inputs[1])))
    loop = typed_loop_class(states)(cell, problem.returns_output)
    try:
        scripted = _compat.jit_script(loop)
    except Exception as error:  # TorchScript has no one type of error for Python that it does not support
        arguments = inspect.signature(cell.forward).parameters.values()
        annotated = any(argument.annotation is not argument.empty for argument in arguments)
        hint = "" if annotated or states == 1 else "It needs the state's type, such as tuple[Tensor, Tensor]. "
        raise Unsupported(f"TorchScript cannot compile the cell. {hint}{one_line(error)}") from error
    return scan_model(problem, scripted, cell)


def compiled_step(problem: ScanProblem) -> ModelDef:
    """A Python loop over the cell under torch.compile."""
    _refuse_a_long_loop(problem)
    cell = build_cell(problem)
    # A compiled function costs less for each call than a compiled module. A user's cell may have graph breaks.
    step = compiled(lambda x, state: cell(x, state), fullgraph=False)
    return _with_state_gradients(scan_model(problem, StepLoop(step, problem.returns_output), cell))


def torch_scan(problem: ScanProblem) -> ModelDef:
    """torch's own scan, a prototype, under torch.compile."""
    _refuse_a_long_loop(problem)
    cell, scan = build_cell(problem), _compat.torch_scan()

    def step(state: Any, x: Any) -> tuple[Any, Any]:
        y, state = output_and_state(cell(x, state), problem.returns_output)
        return map_tensors(torch.clone, (state, y))  # torch's scan allows no result to alias another tensor

    def forward(xs: Any, state: Any) -> tuple[Any, Any]:
        state, ys = scan(step, state, xs)
        return ys, state

    model = _with_state_gradients(scan_model(problem, compiled(forward), cell))
    return skipped_on(_compat.compile_error(), "torch cannot compile its scan of this cell", model)


def fused(problem: ScanProblem) -> ModelDef:
    """The cell under fastrnn_kernels.Scan."""
    import fastrnn_kernels  # imports triton, which only this model should have to wait for

    cell = build_cell(problem)
    layer = fastrnn_kernels.Scan(cell)
    if problem.seq_len > MAX_LOOP_STEPS:
        route = fastrnn_kernels.explain(layer, *problem.inputs)
        if route.backend == "torch-loop":
            _refuse_a_long_loop(problem, f", and the cell cannot be fused: {route.reason}")
    return scan_model(problem, layer, cell)


def _refuse_a_long_loop(problem: ScanProblem, more: str = "") -> None:
    if problem.seq_len > MAX_LOOP_STEPS:
        raise Unsupported(f"a loop on the host is too slow for more than {MAX_LOOP_STEPS:,} steps{more}")


def _with_state_gradients(model: ModelDef) -> ModelDef:
    """With gradients for the initial state, the first step is like all others, and torch compiles only one graph."""

    def with_gradient(tensor: Tensor) -> Tensor:
        is_inexact = tensor.is_floating_point() or tensor.is_complex()
        return tensor if tensor.requires_grad else tensor.detach().requires_grad_(is_inexact)

    xs, state = model.inputs
    return model._replace(inputs=(xs, map_tensors(with_gradient, state)))
