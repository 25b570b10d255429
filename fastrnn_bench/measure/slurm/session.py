"""Opens a run for Slurm, on a login node that need not have the GPU that the jobs will get."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from fastrnn_bench.errors import InputError
from fastrnn_bench.measure.manager.session import new_run
from fastrnn_bench.measure.planning.config import Config, parse_config
from fastrnn_bench.measure.planning.options import Options, overlay
from fastrnn_bench.measure.planning.plan import Plan
from fastrnn_bench.measure.slurm.queue import Queue
from fastrnn_bench.measure.slurm.run import SlurmRun
from fastrnn_bench.results.folder import IDENTITY, RUN, RunFolder, locked, read_description
from fastrnn_bench.results.schema import LAUNCHES

_CHANGEABLE = ("plugin", "timeout")
_GPU_DEFAULTS = {"precision": ["tf32"], "launch": list(LAUNCHES)}


def is_slurm_run(flags: Options, config: Config | None) -> bool:
    out = _given(flags, config).get("out")
    return out is not None and Path(out, RUN).exists() and "slurm" in read_description(Path(out))


@contextmanager
def open_slurm_run(
    flags: Options, config: Config | None, partition: str | None, resume: bool, command: str
) -> Iterator[SlurmRun]:
    """Only a run that is resumed may leave its partition out."""
    given = _given(flags, config)
    overrides = {key: given[key] for key in _CHANGEABLE if key in given} if resume else {}
    if resume and not is_slurm_run(flags, config):
        raise InputError("--resume with --slurm needs --out, naming a run that was started with --slurm")
    recorded = read_description(Path(given["out"])) if resume else {}
    queue = Queue(recorded["slurm"] if partition is None else partition)

    if resume:
        device = recorded["options"]["device"]
        plan, draft = _draft(overrides, parse_config(recorded["options"]), device, command)
        if config or given.keys() - {"out", *_CHANGEABLE}:
            _require_same_work(draft, _draft(flags, config, given.get("device", device), command)[1], given["out"])
    else:
        plan, draft = _draft(flags, config, given.get("device", "cuda" if queue.has_gpus else "cpu"), command)

    description: dict[str, Any] = (recorded or draft.description | {"machine": {}}) | {"slurm": queue.partition}
    rows = (replace(row, **{name: description[name] for name in IDENTITY}) for row in draft.planned.values())
    folder = RunFolder(Path(given.get("out", f"results/{description['run_id']}")), description, rows)
    with locked(folder.path):
        if resume:
            folder.reopen()
        else:
            folder.create()
        yield SlurmRun(folder, plan.tasks, queue, overrides)


def _given(flags: Options, config: Config | None) -> Options:
    return overlay(config.options if config else {}, flags)


def _draft(flags: Options, config: Config | None, device: str, command: str) -> tuple[Plan, RunFolder]:
    """The run as it would be on that device, checked and described by opening it on the CPU in a scratch folder."""
    config = config or Config()
    if device != "cpu":
        config = replace(config, options=_GPU_DEFAULTS | config.options)
    with (
        tempfile.TemporaryDirectory() as scratch,
        new_run(flags | {"device": "cpu", "out": scratch}, config, command) as (plan, folder),
    ):
        folder.description["options"]["device"] = device.partition(":")[0]  # a job sees one GPU
        return plan, folder


def _require_same_work(recorded: RunFolder, asked: RunFolder, out: str) -> None:
    then, now = (
        (options["device"], [case | {"timeout": None} for case in options["case"]])
        for options in (recorded.description["options"], asked.description["options"])
    )
    if then != now:
        raise InputError(f"cannot resume {out}: the options are not those in its {RUN}. Leave them out.")
