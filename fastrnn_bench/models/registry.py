"""The registry of models by name: the built-in ones, and those that users register."""

import importlib
import inspect
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import KW_ONLY, dataclass, replace
from typing import Literal

import torch

from fastrnn_bench import _compat
from fastrnn_bench.errors import InputError, unknown
from fastrnn_bench.models import requirements
from fastrnn_bench.models.definition import ModelDef, Unsupported
from fastrnn_bench.models.problem import Problem
from fastrnn_bench.models.workloads.user_cell import UserCell
from fastrnn_bench.models.workloads.workload import Workload

Creator = Callable[..., ModelDef]  # it is called with the keyword `problem`
Requirement = Callable[[torch.device], str | None]
Origin = Literal["built-in", "plugin", "caller"]  # "caller" is a script or a notebook, which no worker can import

# The modules of families/, in the order of `bench list`.
_FAMILIES = ("lstm", "varlen", "layernorm", "single_state", "cnn")


@dataclass(frozen=True)
class Model:
    name: str
    group: str
    workload: Workload
    summary: str  # its line in `bench list`
    create: Creator
    unavailable: Requirement = requirements.nothing  # returns why the model cannot run on a device, or None
    _: KW_ONLY
    origin: Origin = "built-in"
    on_request: bool = False  # selected by its name or by the group `all`, but not by its own group
    replaces: str = ""  # on a torch without TorchScript, it is selected with this baseline and takes its place
    uncapturable: str = ""  # the reason why it cannot be captured in a CUDA graph, if that is known
    seeded_zoneout: bool = False  # it supports any `Problem.zoneout`, and draws its masks as the reference does
    layout: str = ""  # another project's layout that its module's weights can be mapped to
    cell: UserCell | None = None  # the cell from which `register_cell` made this model


_models: dict[str, Model] = {}
current_origin: ContextVar[Origin] = ContextVar("origin", default="caller")  # of the models being registered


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


def add(model: Model) -> None:
    _check_may_add(model)
    _models[model.name] = model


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


def workloads(group: str) -> dict[str, Workload]:
    """The workloads of a group by name. Where some of its models are checked, each has its reference."""
    found: dict[str, Workload] = {}
    for model in models().values():
        if model.group == group:
            found.setdefault(model.workload.name, model.workload)
    if not found:
        raise unknown("group", group, groups())
    return found


def add_users_model(name: str, group: str, computes: str, create: Creator, checked: bool) -> None:
    workload = workloads(group)[computes]
    workload = workload if checked else replace(workload, reference=None)
    add(Model(name, group, workload, summary_of(create), create, origin=current_origin.get()))


def summary_of(create: Callable[..., ModelDef]) -> str:
    return (inspect.getdoc(create) or "").partition("\n")[0]


def build(model: Model, problem: Problem) -> ModelDef:
    try:
        definition = model.create(problem=problem)
    except NotImplementedError as error:  # how a user's creator says that it does not support a case
        if model.origin == "built-in":
            raise
        raise Unsupported(str(error) or "does not support this case") from error
    if not isinstance(definition, ModelDef):
        raise TypeError(f"the creator returned a {type(definition).__name__}, not a ModelDef")
    return definition
