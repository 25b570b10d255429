"""Every model by name: the built-in ones, and those that users register."""

import importlib
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch

from fastrnn_bench import _compat
from fastrnn_bench.errors import InputError, unknown
from fastrnn_bench.models import legacy, needs
from fastrnn_bench.models.definition import ModelDef, Unsupported
from fastrnn_bench.models.functions.function import Function
from fastrnn_bench.models.problem import Problem

Creator = Callable[..., ModelDef]
Need = Callable[[torch.device], str | None]
Origin = Literal["built-in", "plugin", "caller"]  # the caller is a script or a notebook, which no worker can import

# The modules of families/, in the order of `bench list`.
_FAMILIES = ("lstm", "regularised", "varlen", "layernorm", "gru", "rnn", "indrnn", "cnn", "compiled")


@dataclass(frozen=True, kw_only=True)
class Model:
    name: str
    group: str
    function: Function
    create: Creator
    unavailable: Need
    origin: Origin = "built-in"
    on_request: bool = False  # measured when it is named and in the group `all`, but not when its own group is
    replaces: str = ""  # the baseline that it replaces on a torch without TorchScript; elsewhere it must be named
    uncapturable: str = ""  # why no CUDA graph of it is attempted
    seeded_zoneout: bool = False  # it honours any `Problem.zoneout`, and draws its masks as the reference does
    layouts: tuple[str, ...] = ()  # other projects' layouts that its module's weights can be mapped to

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
    name: str, group: str, function: Function, need: Need = needs.nothing, **traits: Any
) -> Callable[[Creator], Creator]:
    """Adds the decorated creator to the registry. `traits` are further fields of `Model`."""

    def add(create: Creator) -> Creator:
        model = Model(name=name, group=group, function=function, create=create, unavailable=need, **traits)
        # A notebook's cell may run again.
        if name in _models and not _models[name].origin == model.origin == "caller":
            raise InputError(f"there is already a model named {name!r}")
        if not legacy.takes_problem(create):
            legacy.check_signature(name, create)
            model = replace(model, function=replace(function, reference=None))
        _models[name] = model
        return create

    return add


def fused_contender(name: str, group: str, function: Function, **traits: Any) -> Callable[[Creator], Creator]:
    """`contender` for a module of fastrnn_kernels."""
    return contender(name, group, function, needs.triton, seeded_zoneout=True, **traits)


def register(name: str, *, group: str, computes: str | None = None) -> Callable[[Creator], Creator]:
    """Enters the decorated creator, which returns a `ModelDef`, into a group's race.

    A creator that takes `problem: Problem` is checked against the function that `computes` names; by default, the
    group's first. Any other is taken to be written for fastrnns: it gets fastrnns's keywords, and is not checked.
    """
    if not name or name != name.strip() or "," in name:
        raise InputError(f"{name!r} cannot name a model: a name has no commas, and no spaces at its ends")
    functions: dict[str, Function] = {}
    for model in models().values():
        if model.group == group:
            functions.setdefault(model.function.name, model.function)
    if not functions:
        raise unknown("group", group, groups())
    computes = computes or next(iter(functions))
    if computes not in functions:
        raise unknown("function", computes, functions)
    return contender(name, group, functions[computes], origin=_origin.get())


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
    except NotImplementedError as error:  # how a user's creator says that it has no form for a case
        if model.origin == "built-in":
            raise
        raise Unsupported(str(error) or "has no form for this case") from error
    if not isinstance(definition, ModelDef):
        raise TypeError(f"the creator returned a {type(definition).__name__}, not a ModelDef")
    return definition
