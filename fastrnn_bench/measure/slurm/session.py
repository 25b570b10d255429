"""Opens a run for Slurm, on a login node that may lack the GPU that the jobs will get."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fastrnn_bench.errors import InputError
from fastrnn_bench.measure.manager.session import new_run, resumed_run
from fastrnn_bench.measure.planning.config import Config, combined_options
from fastrnn_bench.measure.planning.options import CHANGEABLE_ON_RESUME, Options
from fastrnn_bench.measure.slurm.queue import Queue
from fastrnn_bench.measure.slurm.run import SlurmRun
from fastrnn_bench.results.folder import RUN, read_description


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
    queue = Queue(read_description(Path(str(given.out)))["slurm"] if partition is None else partition)
    if resume:
        opening = resumed_run(flags, config, queue.partition)
    else:
        device = Options.of(device=given.device or ("cuda" if queue.has_gpus else "cpu"))
        opening = new_run(flags | device, config, command, queue.partition)
    with opening as (plan, folder):
        yield SlurmRun(folder, plan.tasks, queue, overrides)
