"""`register_scan`, `register_cell` and `register_model`. Each makes a group of models from one function."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn

from fastrnn_bench.errors import InputError
from fastrnn_bench.models import registry, requirements
from fastrnn_bench.models.own import scans
from fastrnn_bench.models.workloads import user_model
from fastrnn_bench.models.workloads.recurrence import as_torch_state
from fastrnn_bench.models.workloads.user_scan import UserScan
from fastrnn_bench.models.workloads.workload import Workload

MAX_STATES = 64

Factory = TypeVar("Factory", bound=Callable[..., Any])
_Way = Callable[..., registry.Model]  # one way to run a user's code, which makes one model of the group


def _way(create: registry.Creator, requirement: registry.Requirement = requirements.nothing, **traits: Any) -> _Way:
    summary = registry.summary_of(create)
    return partial(registry.Model, summary=summary, create=create, unavailable=requirement, **traits)


_CELL_WAYS = {
    "py": _way(scans.python_loop),
    "jit": _way(scans.scripted_loop, requirements.torchscript),
    "compile": _way(scans.compiled_step, requirements.inductor),
    "scan": _way(scans.torch_scan, requirements.torch_scan, on_request=True, uncapturable=scans.READS_THE_STEP),
    "triton": _way(scans.fused, requirements.triton),
}
_SCAN_WAYS = {suffix: way for suffix, way in _CELL_WAYS.items() if suffix != "jit"}
_MODEL_WAYS = {"torch": _way(user_model.as_it_is), "triton": _way(user_model.converted, requirements.triton)}


def register_scan(name: str, *, reference: Callable[..., Any] | None = None) -> Callable[[Factory], Factory]:
    """Makes the group `name`, whose models each run a step over a sequence in a different way.

    The decorated function takes `(seq_len, batch, input_size, hidden_size)`, and returns the `(cell, xs, state)` of
    `fastrnn_kernels.scan`, on the CPU in fp32. For sequences too long for a Python loop, `reference(cell, xs, state)`
    can replace the loop that the models are checked against.
    """
    registry.check_name(name, "scan")

    def add(factory: Factory) -> Factory:
        _check_factory(f"the scan {name!r}", factory, "seq_len", "batch", "input_size", "hidden_size")
        _add_group(UserScan(name, factory, reference).workload(), _SCAN_WAYS)
        return factory

    return add


def register_cell(name: str, *, states: int = 1) -> Callable[[Factory], Factory]:
    """`register_scan` for a cell whose input is [B, I] and whose states are [B, H].

    Decorate a module's class, or a function that returns a module. Either is called with the input size and the hidden
    size. The module is called as `cell(x, state)`, where `state` is a tensor [B, H] or, with more `states`, a tuple
    of them. It returns its new state, whose first tensor is the output, or it returns `(output, state)`.
    """
    registry.check_name(name, "cell")
    if type(states) is not int or not 1 <= states <= MAX_STATES:
        raise InputError(f"states must be the number of the cell's state tensors, 1 to {MAX_STATES}, not {states!r}")

    def add(factory: Factory) -> Factory:
        _check_factory(f"the cell {name!r}", factory, "input_size", "hidden_size")
        scan = UserScan(name, partial(_cell_and_inputs, factory, states), hint=f"with states={states}, ")
        _add_group(scan.workload(), _CELL_WAYS)
        return factory

    return add


def register_model(name: str) -> Callable[[Factory], Factory]:
    """Makes the group `name`, with a whole model as it is and after `fastrnn_kernels.convert`.

    The decorated function takes no arguments, and returns `(model, inputs)` as for `bench model`.
    """
    registry.check_name(name, "model")

    def add(factory: Factory) -> Factory:
        _check_factory(f"the model {name!r}", factory)
        _add_group(user_model.workload(name, factory), _MODEL_WAYS)
        return factory

    return add


def _add_group(workload: Workload, ways: Mapping[str, _Way]) -> None:
    shared = {"origin": registry.current_origin.get(), "add_group": partial(_add_group, workload, ways)}
    members = [way(f"{workload.name}_{suffix}", workload.name, workload, **shared) for suffix, way in ways.items()]
    registry.add_group(workload.name, members)


def _check_factory(what: str, factory: Any, *arguments: str) -> None:
    expected = f"{what} must be a class or a function of ({', '.join(arguments)})"
    if isinstance(factory, nn.Module) or not callable(factory):
        raise InputError(f"{expected}, not an instance of {type(factory).__name__}")
    try:
        inspect.signature(factory).bind(*arguments)
    except TypeError as error:
        raise InputError(f"{expected}: {error}") from None


def _cell_and_inputs(factory: Callable[..., Any], states: int, T: int, B: int, I: int, H: int) -> tuple[Any, Any, Any]:
    """The initial states are uniform in [0, 1), which is valid for a normaliser or a probability too."""
    cell, xs = factory(I, H), torch.randn(T, B, I)
    return cell, xs, as_torch_state(tuple(torch.rand(B, H, requires_grad=True) for _ in range(states)))
