"""Submits, watches and cancels jobs on one partition of a Slurm cluster. submitit writes and sends the jobs."""

import os
import re
import shutil
import signal
import subprocess
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from fastrnn_bench.errors import InputError, known, one_line

CPUS_PER_GPU_JOB = 4  # for compiling models in parallel

# Slurm's commands take options from the environment. These variables would filter what sinfo, squeue and scancel see,
# override the options in a job's script, or make a job one that squeue does not list under its id. sbatch's other
# variables stay, because they are how a user chooses an account, a time limit or a constraint.
_CONFLICTING_VARIABLE = re.compile(
    r"(SINFO|SQUEUE|SCANCEL)_\w+"
    r"|SBATCH_(PARTITION|JOB_NAME|GRES|GPUS\w*|CPUS_PER_GPU|EXCLUSIVE|OUTPUT|ERROR|OPEN_MODE|SIGNAL)"
    r"|SBATCH_(ARRAY_INX|CLUSTERS|WAIT)"
)


class Queue:
    def __init__(self, partition: str) -> None:
        if not find_spec("submitit"):
            raise InputError("--slurm needs submitit: install this package's extra 'slurm', or pip install submitit")
        if not shutil.which("sbatch"):
            raise InputError("--slurm needs Slurm's commands, and there is no sbatch on PATH")
        nodes = [line.split() for line in _slurm("sinfo", "--all", "--noheader", "--format=%R %G").splitlines()]
        self.partition = known("partition", partition, dict.fromkeys(name for name, *_ in nodes))
        self.has_gpus = any(name == partition and "gpu" in resources for name, resources in nodes)

    def submit(self, name: str, logs: Path, gpu: bool, work: Callable[[], None]) -> str:
        """Submits a job and returns its id.

        The job waits for any other job of the same name, such as one left behind by a `bench` that was killed.
        """
        import submitit

        executor = submitit.SlurmExecutor(logs)
        needs: dict[str, Any] = {"gres": "gpu:1", "cpus_per_task": CPUS_PER_GPU_JOB} if gpu else {"exclusive": True}
        # `time=None` selects the partition's default time limit instead of submitit's five minutes.
        executor.update_parameters(job_name=name, partition=self.partition, dependency="singleton", time=None, **needs)
        try:
            with _without_conflicting_variables():
                return executor.submit(_run_job, work).job_id
        except submitit.core.utils.FailedJobError as error:
            raise OSError(f"Slurm refused a job: {one_line(error).partition(': ')[2]}") from None

    def unfinished(self, jobs: Collection[str]) -> set[str]:
        """Those of the jobs that are still queued or running.

        This asks squeue. submitit would ask sacct, and wait for ever for a lost job on a cluster without accounting.
        """
        try:
            listed = _slurm("squeue", "--all", "--noheader", "--format=%i", f"--user={os.getuid()}")
        except OSError as error:
            warnings.warn(f"{error}. Still waiting.", stacklevel=1)
            return set(jobs)
        return set(jobs) & set(listed.split())

    def cancel(self, jobs: Collection[str]) -> None:
        with _without_conflicting_variables():
            subprocess.run(["scancel", "--quiet", *jobs], check=False)


def _run_job(work: Callable[[], None]) -> None:
    """submitit handles these signals in order to save a checkpoint. A run folder can always be resumed without one."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    work()


def _slurm(*command: str) -> str:
    with _without_conflicting_variables():
        finished = subprocess.run(command, capture_output=True, text=True, check=False)
    if finished.returncode:
        raise OSError(f"{command[0]} failed: {finished.stderr.strip()}")
    return finished.stdout


@contextmanager
def _without_conflicting_variables() -> Iterator[None]:
    """This changes the process's own environment for a moment, because submitit takes no environment for sbatch."""
    hidden = {name: os.environ.pop(name) for name in list(os.environ) if _CONFLICTING_VARIABLE.fullmatch(name)}
    try:
        yield
    finally:
        os.environ.update(hidden)
