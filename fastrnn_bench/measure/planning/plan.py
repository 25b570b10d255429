"""From the options that were given to the rows to measure. Any mistake in them is found here, before any work."""

import itertools
import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from fastrnn_bench.errors import InputError, unknown
from fastrnn_bench.measure.planning.config import Config, load_config
from fastrnn_bench.measure.planning.options import DEFAULTS, JIT_OPTIONS, WHOLE_RUN, Options, overlay
from fastrnn_bench.measure.planning.task import Task
from fastrnn_bench.models import registry, shipping
from fastrnn_bench.models.case import Case
from fastrnn_bench.models.plugins import load_plugins
from fastrnn_bench.models.precision import PRECISIONS
from fastrnn_bench.results.schema import LAUNCHES, PHASES, SIZES, Key

MAX_ROWS = 5_000
SMALL_PRESET = "small"
SHRUNK_NOTICE = f"No GPU found: using the preset {SMALL_PRESET!r}. Give a size to choose your own."


@dataclass(frozen=True, kw_only=True)
class Plan:
    device: torch.device
    plugins: list[str]
    out: str | None
    cases: dict[str, Options]  # by name, with every default filled in that all its models share
    tasks: list[Task]
    shrunk: bool  # the small preset was chosen for the user


def make_plan(flags: Options, config: Config | None, defaults: Options | None = None) -> Plan:
    """`defaults` are a command's own, where they differ from those of `run`."""
    shrunk = config is None and not flags.keys() & {*SIZES, "device"} and not torch.cuda.is_available()
    config = config or (load_config(SMALL_PRESET) if shrunk else Config())
    common = overlay(config.options, flags)
    device = find_device(common.get("device"))
    load_plugins(common.get("plugin", []))

    cases = {}
    for name, own in (config.cases or {"": {}}).items():
        given = overlay(config.options, own, flags)
        options = overlay(_defaults(device), defaults or {}, given)
        options |= {"models": _select(options), "group": None, "exclude": None}
        if "batch" not in given and any(registry.models()[model].function.default_batch for model in options["models"]):
            options["batch"] = None  # there is no one value to fill in
        cases[name] = {key: value for key, value in options.items() if key not in WHOLE_RUN and value is not None}

    axes = (*SIZES, "precision", "models", "launch", "phase")
    rows = sum(math.prod(len(options.get(axis, [None])) for axis in axes) for options in cases.values())
    if rows > MAX_ROWS:
        raise InputError(f"these options make {rows:,} rows, and the limit for one run is {MAX_ROWS:,}")
    for model in {model for options in cases.values() for model in options["models"]}:
        shipping.pack(registry.models()[model])  # refuses one that no worker could be sent
    tasks: dict[Key, Task] = {}
    for name, options in cases.items():
        for task in _tasks(name, options):
            tasks.setdefault(task.key, task)  # cases may overlap, above all once flags override them
    return Plan(
        device=device,
        plugins=common.get("plugin", []),
        out=common.get("out"),
        cases=cases,
        tasks=list(tasks.values()),
        shrunk=shrunk,
    )


def find_device(name: str | None) -> torch.device:
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    device = torch.device(name or ("cuda" if gpus else "cpu"))
    if device.type == "cpu":
        return device
    if (device.index or 0) >= gpus:
        raise InputError(f"there is no device {name}: torch sees {gpus or 'no'} GPU{'s' * (gpus > 1)} here")
    return torch.device("cuda", device.index or 0)


def shuffled(tasks: Sequence[Task], round_number: int) -> list[Task]:
    """A round's order. Cases, and the models within one, move as blocks: a worker holds one of each at a time."""
    blocks: dict[Case, dict[str, list[Task]]] = {}
    for task in tasks:
        if round_number <= task.rounds:
            blocks.setdefault(task.case, {}).setdefault(task.model, []).append(task)
    generator = random.Random(f"{tasks[0].case.seed} {round_number}")
    return [
        task
        for models in generator.sample(list(blocks.values()), len(blocks))
        for block in generator.sample(list(models.values()), len(models))
        for task in block
    ]


def _defaults(device: torch.device) -> Options:
    return DEFAULTS | {
        "precision": ["fp32" if PRECISIONS["tf32"].unavailable(device) else "tf32"],
        "launch": list(LAUNCHES) if device.type == "cuda" else ["eager"],
    }


def _select(options: Options) -> list[str]:
    models, groups, excluded = registry.models(), options["group"] or ["all"], options["exclude"] or []
    for group in groups:
        if group not in (choices := [*registry.groups(), "all"]):
            raise unknown("group", group, choices)
    for name in (*(options["models"] or []), *excluded):
        if name not in models:
            raise unknown("model", name, models)

    members = [name for name, model in models.items() if model.group in groups or "all" in groups]
    if strays := [name for name in options["models"] or [] if name not in members]:
        raise InputError(f"the model {strays[0]!r} is in the group {models[strays[0]].group}, not {', '.join(groups)}")
    usual = [name for name in members if not models[name].replaces and ("all" in groups or not models[name].on_request)]
    chosen = options["models"] or [name for name in usual if name not in excluded]
    if not chosen:
        raise InputError("exclude leaves no model to measure")
    fallbacks = [name for name in map(registry.available_baseline, chosen) if name not in (*chosen, *excluded)]
    return [*chosen, *fallbacks]


def _tasks(name: str, options: Options) -> Iterator[Task]:
    counts: Options = {key: options.get(key) for key in ("rounds", "warmup", "nloops", "timeout")}
    phases = [phase for phase in PHASES if phase in options["phase"]]
    settings: Options = {key: options[key] for key in ("bidirectional", "seed", "input_grad")}
    settings["jit"] = tuple((key, options[key]) for key in JIT_OPTIONS if options.get(key) != DEFAULTS.get(key))
    for precision, *sizes in itertools.product(options["precision"], *(options.get(size, [None]) for size in SIZES)):
        for model in options["models"]:
            function = registry.models()[model].function
            shape: Options = {**dict(zip(SIZES, sizes, strict=True)), **function.fixed_sizes}
            shape["batch"] = shape["batch"] or function.default_batch or DEFAULTS["batch"][0]
            case = Case(**shape, **settings, precision=precision)
            for phase, launch in itertools.product(phases, options["launch"]):
                yield Task(model=model, case=case, launch=launch, phase=phase, case_name=name, **counts)
