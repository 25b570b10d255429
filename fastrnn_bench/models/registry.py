"""The registry of models by name: the built-in ones, and those that users register."""

import importlib
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Literal

import torch

from fastrnn_bench import _compat
from fastrnn_bench.errors import InputError, known
from fastrnn_bench.models import requirements
from fastrnn_bench.models.definition import ModelDef, Unsupported
from fastrnn_bench.models.problem import Problem
from fastrnn_bench.models.workloads.cells import UNCHECKED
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
    backend: str = ""  # what runs, for a model whose backend cannot be observed
    # Creators by their backends. Each row is that of the fastest one that passes the check. `create` is the first.
    alternatives: Mapping[str, Creator] = field(default_factory=dict, compare=False)
    add_group: Callable[[], None] | None = None  # for a user's cell, step or model: registers its group in a worker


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
    for name in [name for name, model in _models.items() if model.group == group and model.add_group]:
        del _models[name]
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


def find_workload(name: str, group: str, computes: str | None) -> Workload:
    """The workload of a user's model. A group that only users' creators are in may compute anything."""
    members = [model for model in models().values() if model.group == group]
    if members and (members[0].origin == "built-in" or members[0].add_group):
        choices = _workloads(members)
        return choices[known("workload", computes or members[0].workload.name, choices)]
    _check_new_group(group)
    first = members[0] if members and members[0].name != name else None
    choices = {UNCHECKED.name: UNCHECKED} | _workloads(models().values())
    workload = choices[known("workload", computes or (first.workload if first else UNCHECKED).name, choices)]
    return replace(workload, baseline=first.name if first else name)


def _workloads(members: Iterable[Model]) -> dict[str, Workload]:
    """Where only some of a workload's models are checked, the first one is, and it has the reference."""
    found: dict[str, Workload] = {}
    for model in members:
        found.setdefault(model.workload.name, model.workload)
    return found


def _check_new_group(group: str) -> None:
    """A built-in group's name with its letters swapped or in capitals is a slip, which would switch the check off."""
    check_name(group, "group")
    if group == "all":
        raise InputError("'all' stands for every group, and cannot name one")
    for model in models().values():
        if model.origin == "built-in" and sorted(group.lower()) == sorted(model.group):
            raise InputError(f"unknown group {group!r}. Did you mean {model.group!r}?")


def add_users_model(name: str, group: str, computes: str, create: Creator, checked: bool) -> None:
    workload = find_workload(name, group, computes)
    if not checked or workload.is_whole_model:  # only a whole model's own two versions know its output gradients
        workload = replace(workload, reference=None)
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
