"""Turns options into the rows to measure. Any mistake in the options is found here, before any work starts."""

import itertools
import math
import random
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from fastrnn_bench.errors import InputError, known
from fastrnn_bench.measure.planning.config import Config, load_config
from fastrnn_bench.measure.planning.options import JIT_OPTIONS, Options
from fastrnn_bench.measure.planning.task import Task
from fastrnn_bench.models import registry, serialization
from fastrnn_bench.models.case import Case
from fastrnn_bench.models.plugins import load_plugins
from fastrnn_bench.models.precision import PRECISIONS
from fastrnn_bench.results.schema import LAUNCHES, PHASES, SIZES, Key

MAX_ROWS = 5_000
SMALL_PRESET = "small"
SMALL_PRESET_NOTICE = f"No GPU found: using the preset {SMALL_PRESET!r}. Give a size to choose your own."

_SWEPT_SIZES = (*SIZES, "proj_size")


@dataclass(frozen=True, kw_only=True)
class Plan:
    device: torch.device
    plugins: tuple[str, ...]
    out: str | None
    cases: dict[str, Options]  # the resolved options of each [[case]] by name, or of the only case under ""
    tasks: list[Task]
    uses_small_preset: bool  # there is no GPU, and the user chose no size, device or config

    def only(self, keys: Collection[Key]) -> "Plan":
        """Some of its rows: those that the gate wants to confirm, or those of one Slurm job."""
        tasks = [task for task in self.tasks if task.key in keys]
        if len(tasks) < len(keys):
            raise InputError("the run has rows that the options in its run.json do not plan")
        return replace(self, tasks=tasks)


def make_plan(flags: Options, config: Config | None, defaults: Options | None = None, remote: bool = False) -> Plan:
    """`defaults` are a command's own defaults, where they differ from those of `bench run`.

    A `remote` plan is for Slurm's jobs. Its device must be given, and may be absent here.
    """
    uses_small_preset = (
        config is None and not flags.explicit & {*_SWEPT_SIZES, "device"} and not torch.cuda.is_available()
    )
    config = config or (load_config(SMALL_PRESET) if uses_small_preset else Config())
    whole_run = config.options | flags
    device = torch.device(str(whole_run.device).partition(":")[0]) if remote else find_device(whole_run.device)
    load_plugins(whole_run.plugin)

    base = _device_defaults(device, remote) | (defaults or Options()) | config.options
    cases = {name: _resolve(base | case | flags) for name, case in (config.cases or {"": Options()}).items()}
    if (rows := sum(map(_row_count, cases.values()))) > MAX_ROWS:
        raise InputError(f"these options make {rows:,} rows, and the limit for one run is {MAX_ROWS:,}")
    for model in {model for options in cases.values() for model in options.models}:
        serialization.serialize(registry.models()[model])  # raises for a model that cannot be sent to a worker
    tasks: dict[Key, Task] = {}
    for name, options in cases.items():
        for task in _tasks(name, options):
            tasks.setdefault(task.key, task)  # cases can overlap, especially once flags override them
    return Plan(
        device=device,
        plugins=whole_run.plugin,
        out=whole_run.out,
        cases=cases,
        tasks=list(tasks.values()),
        uses_small_preset=uses_small_preset,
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
    """The tasks of one round, in that round's random order.

    The tasks of a case stay together, and within it those of a model, because a worker caches one of each at a time.
    """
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


def _device_defaults(device: torch.device, remote: bool) -> Options:
    if device.type != "cuda":
        return Options.of(precision=("fp32",), launch=("eager",))
    has_tf32 = remote or not PRECISIONS["tf32"].unavailable(device)
    return Options.of(precision=("tf32" if has_tf32 else "fp32",), launch=LAUNCHES)


def _resolve(options: Options) -> Options:
    """One case's options as run.json records them: with every model named, and without the whole run's options.

    If a model has a default batch of its own and the user gave none, `batch` is left empty.
    """
    if (proj_size := max(options.proj_size, default=0)) >= (hidden_size := min(options.hidden_size)):
        raise InputError(f"proj_size must be smaller than hidden_size, but {proj_size} is not below {hidden_size}")
    models = _select_models(options)
    if "batch" not in options.explicit and any(registry.models()[name].workload.default_batch for name in models):
        options = replace(options, batch=())
    return replace(options, models=models, group=(), exclude=(), device=None, plugin=(), out=None)


def _select_models(options: Options) -> tuple[str, ...]:
    models, groups = registry.models(), options.group or ("all",)
    for group in groups:
        known("group", group, [*registry.groups(), "all"])
    for name in (*options.models, *options.exclude):
        known("model", name, models)

    members = {name: model for name, model in models.items() if model.group in groups or "all" in groups}
    for name in options.models:
        if name not in members:
            raise InputError(f"the model {name!r} is in the group {models[name].group}, not {', '.join(groups)}")
    chosen = options.models or [
        name
        for name, model in members.items()
        if name not in options.exclude and not model.replaces and ("all" in groups or not model.on_request)
    ]
    if not chosen:
        raise InputError("exclude leaves no model to measure")
    replacements = [
        name for name in map(registry.available_baseline, chosen) if name not in (*chosen, *options.exclude)
    ]
    return (*chosen, *replacements)


def _row_count(options: Options) -> int:
    axes = (*_SWEPT_SIZES, "precision", "models", "launch", "phase")
    return math.prod(len(getattr(options, axis)) or 1 for axis in axes)


def _tasks(case_name: str, options: Options) -> Iterator[Task]:
    phases = [phase for phase in PHASES if phase in options.phase]
    jit = tuple(
        (name, getattr(options, name)) for name in JIT_OPTIONS if getattr(options, name) != getattr(Options, name)
    )
    sweeps = (getattr(options, size) or [None] for size in SIZES)
    combinations: Iterator[Any] = itertools.product(
        options.precision, *sweeps, options.proj_size or [0], options.models
    )
    for precision, *sizes, proj_size, model in combinations:
        workload = registry.models()[model].workload
        shape: dict[str, Any] = dict(zip(SIZES, sizes, strict=True))
        shape |= {"proj_size": proj_size, "bidirectional": options.bidirectional, **workload.fixed_sizes}
        shape["batch"] = shape["batch"] or workload.default_batch or Options.batch[0]
        case = Case(
            **shape,
            precision=precision,
            seed=options.seed,
            input_grad=options.input_grad,
            jit=jit,
        )
        for phase, launch in itertools.product(phases, options.launch):
            yield Task(
                model=model,
                case=case,
                launch=launch,
                phase=phase,
                case_name=case_name,
                rounds=options.rounds,
                warmup=options.warmup,
                nloops=options.nloops,
                timeout=options.timeout,
            )
