"""The registry of models by name: the built-in ones, and those that users register."""

import importlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch

from fastrnn_bench import _compat
from fastrnn_bench.errors import InputError, unknown
from fastrnn_bench.models import legacy, requirements
from fastrnn_bench.models.definition import ModelDef, Unsupported
from fastrnn_bench.models.problem import Problem
from fastrnn_bench.models.workloads.user_cell import UserCell
from fastrnn_bench.models.workloads.workload import Workload

Creator = Callable[..., ModelDef]
Requirement = Callable[[torch.device], str | None]
Origin = Literal["built-in", "plugin", "caller"]  # "caller" is a script or a notebook, which no worker can import

# The modules of families/, in the order of `bench list`.
_FAMILIES = ("lstm", "regularised", "varlen", "layernorm", "gru", "rnn", "indrnn", "cnn", "compiled")


@dataclass(frozen=True, kw_only=True)
class Model:
    name: str
    group: str
    workload: Workload
    create: Creator
    unavailable: Requirement  # returns the reason why the model cannot run on a device, or None
    origin: Origin = "built-in"
    on_request: bool = False  # selected by its name or by the group `all`, but not by its own group
    replaces: str = ""  # on a torch without TorchScript, it is selected with this baseline and takes its place
    uncapturable: str = ""  # the reason why it cannot be captured in a CUDA graph, if that is known
    seeded_zoneout: bool = False  # it supports any `Problem.zoneout`, and draws its masks as the reference does
    layouts: tuple[str, ...] = ()  # other projects' layouts that its module's weights can be mapped to
    cell: UserCell | None = None  # the cell from which `register_cell` made this model

    @property
    def summary(self) -> str:
        return (inspect.getdoc(self.create) or "").partition("\n")[0]


_models: dict[str, Model] = {}
_origin: ContextVar[Origin] = ContextVar("origin", default="caller")


def models() -> dict[str, Model]:
    for family in _FAMILIES:
        importlib.import_module(f"{__package__}.families.{family}")
    return _models


def groups() -> list[str]:
    return list(dict.fromkeys(model.group for model in models().values()))


def available_baseline(name: str) -> str:
    """That model's name or, on a torch without TorchScript, the name of the model that replaces it."""
    if not name or _compat.has_torchscript():
        return name
    return next((model.name for model in models().values() if model.replaces == name), name)


def contender(
    name: str, group: str, workload: Workload, requirement: Requirement = requirements.nothing, **traits: Any
) -> Callable[[Creator], Creator]:
    """Adds the decorated creator to the registry. `traits` are further fields of `Model`."""

    def add(create: Creator) -> Creator:
        model = Model(name=name, group=group, workload=workload, create=create, unavailable=requirement, **traits)
        _check_may_add(model)
        if not legacy.takes_problem(create):
            legacy.check_signature(name, create)
            model = replace(model, workload=replace(workload, reference=None))
        _models[name] = model
        return create

    return add


def add_group(group: str, members: Sequence[Model]) -> None:
    """Adds the models of a new group: all of them, or none if a name is taken."""
    origins = {model.origin for model in (*models().values(), *members) if model.group == group}
    if group == "all" or (group in groups() and origins != {"caller"}):
        raise InputError(f"there is already a group named {group!r}")
    for model in members:
        _check_may_add(model)
    _models.update({model.name: model for model in members})


def _check_may_add(model: Model) -> None:
    """A script or notebook may replace its own model, because a notebook's cell can run again."""
    if model.name in _models and not _models[model.name].origin == model.origin == "caller":
        raise InputError(f"there is already a model named {model.name!r}")


def check_name(name: str, kind: str) -> None:
    if not isinstance(name, str):
        raise InputError(f"the first argument must be the {kind}'s name, not a {type(name).__name__}")
    if not name or name != name.strip() or "," in name:
        raise InputError(f"{name!r} cannot name a {kind}: a name has no commas, and no spaces at its ends")


def fused_contender(name: str, group: str, workload: Workload, **traits: Any) -> Callable[[Creator], Creator]:
    """`contender` for a module of fastrnn_kernels."""
    return contender(name, group, workload, requirements.triton, seeded_zoneout=True, **traits)


def register(name: str, *, group: str, computes: str | None = None) -> Callable[[Creator], Creator]:
    """Adds the decorated creator, which returns a `ModelDef`, to a group of models.

    A creator that takes `problem: Problem` is checked against the workload that `computes` names; by default, the
    group's first. Any other creator is taken to be written for fastrnns: it gets fastrnns's keywords, and its
    results only have to be finite.
    """
    check_name(name, "model")
    if not isinstance(computes, str | None):
        raise InputError(f"computes must be the name of a workload, such as 'lstm', not a {type(computes).__name__}")
    workloads: dict[str, Workload] = {}
    for model in models().values():
        if model.group == group:
            workloads.setdefault(model.workload.name, model.workload)
    if not workloads:
        raise unknown("group", group, groups())
    computes = computes or next(iter(workloads))
    if computes not in workloads:
        raise unknown("workload", computes, workloads)
    return contender(name, group, workloads[computes], origin=current_origin())


def current_origin() -> Origin:
    return _origin.get()


@contextmanager
def registering_as(origin: Origin) -> Iterator[None]:
    token = _origin.set(origin)
    try:
        yield
    finally:
        _origin.reset(token)


def build(model: Model, problem: Problem, seed: int) -> ModelDef:
    create = model.create
    try:
        definition = create(problem=problem) if legacy.takes_problem(create) else legacy.call(create, problem, seed)
    except NotImplementedError as error:  # how a user's creator says that it does not support a case
        if model.origin == "built-in":
            raise
        raise Unsupported(str(error) or "does not support this case") from error
    if not isinstance(definition, ModelDef):
        raise TypeError(f"the creator returned a {type(definition).__name__}, not a ModelDef")
    return definition
