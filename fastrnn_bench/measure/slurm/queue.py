"""One partition of a Slurm cluster. submitit sends the jobs."""

import os
import shutil
import signal
import subprocess
import warnings
from collections.abc import Callable, Collection
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from fastrnn_bench.errors import InputError, one_line, unknown

CPUS_BESIDE_A_GPU = 4  # for compiling


class Queue:
    def __init__(self, partition: str) -> None:
        if not find_spec("submitit"):
            raise InputError("--slurm needs submitit: install this package's extra 'slurm', or pip install submitit")
        if not shutil.which("sbatch"):
            raise InputError("--slurm needs Slurm's commands, and there is no sbatch on PATH")
        nodes = [line.split() for line in _slurm("sinfo", "--all", "--noheader", "--format=%R %G").splitlines()]
        if partition not in (names := {name: None for name, *_ in nodes}):
            raise unknown("partition", partition, names)
        self.partition = partition
        self.has_gpus = any(name == partition and "gpu" in resources for name, resources in nodes)

    def submit(self, name: str, logs: Path, gpu: bool, work: Callable[[], None]) -> str:
        """Returns its id. A job waits for any other of its name, such as one left by a `bench` that was killed."""
        import submitit

        executor = submitit.SlurmExecutor(logs)
        room: dict[str, Any] = {"gres": "gpu:1", "cpus_per_task": CPUS_BESIDE_A_GPU} if gpu else {"exclusive": True}
        # With no time given, the partition's own default holds, and not submitit's five minutes.
        executor.update_parameters(job_name=name, partition=self.partition, dependency="singleton", time=None, **room)
        try:
            return executor.submit(_run_job, work).job_id
        except submitit.core.utils.FailedJobError as error:
            raise OSError(f"Slurm refused a job: {one_line(error).partition(': ')[2]}") from None

    def unfinished(self, jobs: Collection[str]) -> set[str]:
        """This asks squeue. submitit would ask sacct, and wait for ever for a lost job where accounting is off."""
        try:
            return set(_slurm("squeue", "--all", "--noheader", "--format=%i", f"--user={os.getuid()}").split()) & {
                *jobs
            }
        except OSError as error:
            warnings.warn(f"{error}. Still waiting.", stacklevel=1)
            return set(jobs)

    def cancel(self, jobs: Collection[str]) -> None:
        subprocess.run(["scancel", "--quiet", *jobs], check=False)


def _run_job(work: Callable[[], None]) -> None:
    """submitit takes over these signals to save a checkpoint, but a run folder always is one."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    work()


def _slurm(*command: str) -> str:
    finished = subprocess.run(command, capture_output=True, text=True, check=False)
    if finished.returncode:
        raise OSError(f"{command[0]} failed: {finished.stderr.strip()}")
    return finished.stdout
