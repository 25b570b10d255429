"""`register_cell`, which makes a group of models from one cell."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from torch import nn

from fastrnn_bench import _compat
from fastrnn_bench.errors import InputError, one_line
from fastrnn_bench.models import registry, requirements
from fastrnn_bench.models.building import compiled
from fastrnn_bench.models.definition import ModelDef, Unsupported
from fastrnn_bench.models.loops.user_cell import CellLoop, typed_loop_class
from fastrnn_bench.models.problem import CellProblem
from fastrnn_bench.models.workloads.user_cell import UserCell, cell_model

MAX_STATES = 64

Factory = TypeVar("Factory", bound=Callable[..., nn.Module])


def register_cell(name: str, *, states: int = 1) -> Callable[[Factory], Factory]:
    """Makes the group `name`, whose models each run the decorated cell over a sequence in a different way.

    Decorate a module's class, or a function that returns a module. Either is called with the input size and the hidden
    size. The module is called as `cell(x, state)`, where `state` is a tensor [B, H] or, with more `states`, a tuple
    of them. It returns its new state, whose first tensor is the output, or it returns `(output, state)`.
    """
    registry.check_name(name, "cell")
    if type(states) is not int or not 1 <= states <= MAX_STATES:
        raise InputError(f"states must be the number of the cell's state tensors, 1 to {MAX_STATES}, not {states!r}")

    def add(factory: Factory) -> Factory:
        _check_factory(name, factory)
        add_cell(UserCell(name, factory, states))
        return factory

    return add


def add_cell(cell: UserCell) -> None:
    workload = cell.workload(baseline=f"{cell.name}_compile")
    registry.add_group(
        cell.name,
        [
            registry.Model(
                name=f"{cell.name}_{suffix}",
                group=cell.name,
                workload=workload,
                summary=registry.summary_of(create),
                create=partial(create, cell),
                unavailable=requirement,
                origin=registry.current_origin.get(),
                cell=cell,
            )
            for suffix, (create, requirement) in _MODELS.items()
        ],
    )


def _check_factory(name: str, factory: Any) -> None:
    expected = f"the cell {name!r} must be a class or a function of (input_size, hidden_size)"
    if isinstance(factory, nn.Module) or not callable(factory):
        raise InputError(f"{expected}, not an instance of {type(factory).__name__}")
    try:
        inspect.signature(factory).bind(1, 1)
    except TypeError as error:
        raise InputError(f"{expected}: {error}") from None


def _python_loop(cell: UserCell, problem: CellProblem) -> ModelDef:
    """The cell in a Python loop."""
    module = cell.build(problem)
    return cell_model(problem, CellLoop(module, problem.returns_output), module)


def _scripted_loop(cell: UserCell, problem: CellProblem) -> ModelDef:
    """The cell and its loop in TorchScript."""
    module = cell.build(problem)
    loop = typed_loop_class(cell.states)(module, problem.returns_output)
    try:
        scripted = _compat.jit_script(loop)
    except Exception as error:  # TorchScript has no one type of error for Python that it does not support
        annotated = any(parameter.annotation is not parameter.empty for parameter in _arguments(module))
        hint = "" if annotated or cell.states == 1 else "It needs the state's type, such as tuple[Tensor, Tensor]. "
        raise Unsupported(f"TorchScript cannot compile the cell. {hint}{one_line(error)}") from error
    return cell_model(problem, scripted, module)


def _compiled_cell(cell: UserCell, problem: CellProblem) -> ModelDef:
    """A Python loop over the cell under torch.compile."""
    module = cell.build(problem)
    # A compiled function costs less for each call than a compiled module. A user's cell may have graph breaks.
    step = compiled(lambda x, state: module(x, state), fullgraph=False)
    return cell_model(problem, CellLoop(step, problem.returns_output), module)


def _fused(cell: UserCell, problem: CellProblem) -> ModelDef:
    """The cell under fastrnn_kernels.Scan."""
    import fastrnn_kernels  # imports triton, which only this model should have to wait for

    module = cell.build(problem)
    layer = fastrnn_kernels.Scan(module)
    route = fastrnn_kernels.explain(layer, *problem.inputs)
    if not route.backend.startswith("triton"):
        raise Unsupported(f"the cell cannot be fused: {route.reason}")
    return cell_model(problem, layer, module)


def _arguments(module: nn.Module) -> list[inspect.Parameter]:
    return list(inspect.signature(module.forward).parameters.values())


_MODELS: dict[str, tuple[Callable[[UserCell, CellProblem], ModelDef], registry.Requirement]] = {
    "py": (_python_loop, requirements.nothing),
    "jit": (_scripted_loop, requirements.torchscript),
    "compile": (_compiled_cell, requirements.inductor),
    "triton": (_fused, requirements.triton),
}
