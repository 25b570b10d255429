"""Opens a run for Slurm, on a login node that may lack the GPU that the jobs will get."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from fastrnn_bench.errors import InputError
from fastrnn_bench.measure.manager.session import new_run, require_same_options
from fastrnn_bench.measure.planning.config import Config, combined_options, parse_config
from fastrnn_bench.measure.planning.options import CHANGEABLE_ON_RESUME, Options
from fastrnn_bench.measure.planning.plan import Plan
from fastrnn_bench.measure.slurm.queue import Queue
from fastrnn_bench.measure.slurm.run import SlurmRun
from fastrnn_bench.results.folder import IDENTITY, RUN, RunFolder, locked, read_description
from fastrnn_bench.results.schema import LAUNCHES

_GPU_DEFAULTS = Options.of(precision=("tf32",), launch=LAUNCHES)


def is_slurm_run(flags: Options, config: Config | None) -> bool:
    out = combined_options(config, flags).out
    return out is not None and Path(out, RUN).exists() and "slurm" in read_description(Path(out))


@contextmanager
def open_slurm_run(
    flags: Options, config: Config | None, partition: str | None, resume: bool, command: str
) -> Iterator[SlurmRun]:
    """`partition` may be None only for a resumed run, which then uses the partition that it recorded."""
    given = combined_options(config, flags)
    overrides = given.only(CHANGEABLE_ON_RESUME) if resume else Options()
    if resume and not is_slurm_run(flags, config):
        raise InputError("--resume with --slurm needs --out, naming a run that was started with --slurm")
    recorded = read_description(Path(given.out)) if resume and given.out else {}
    queue = Queue(recorded["slurm"] if partition is None else partition)

    if resume:
        device = recorded["options"]["device"]
        plan, draft = _draft(overrides, parse_config(recorded["options"]), device, command)
        if config or given.explicit - {"out", *CHANGEABLE_ON_RESUME}:
            _, asked = _draft(flags, config, given.device or device, command)
            require_same_options(draft.description["options"], asked.description["options"], Path(str(given.out)))
    else:
        plan, draft = _draft(flags, config, given.device or ("cuda" if queue.has_gpus else "cpu"), command)

    description: dict[str, Any] = (recorded or draft.description | {"machine": {}}) | {"slurm": queue.partition}
    rows = (replace(row, **{name: description[name] for name in IDENTITY}) for row in draft.planned.values())
    folder = RunFolder(Path(given.out or f"results/{description['run_id']}"), description, rows)
    with locked(folder.path):
        if resume:
            folder.reopen()
        else:
            folder.create()
        yield SlurmRun(folder, plan.tasks, queue, overrides)


def _draft(flags: Options, config: Config | None, device: str, command: str) -> tuple[Plan, RunFolder]:
    """The plan and description that the run would have on that device.

    The device may be absent here, so the run is opened on the CPU, in a scratch folder, with the device's defaults.
    """
    config = config or Config()
    if device != "cpu":
        config = replace(config, options=_GPU_DEFAULTS | config.options)
    with (
        tempfile.TemporaryDirectory() as scratch,
        new_run(flags | Options.of(device="cpu", out=scratch), config, command) as (plan, folder),
    ):
        folder.description["options"]["device"] = device.partition(":")[0]  # a job sees one GPU
        return plan, folder
