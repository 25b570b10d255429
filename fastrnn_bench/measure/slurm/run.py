"""Carries out a plan on Slurm, with one job for each case, so that the models being compared run on the same GPU.

Each job writes an ordinary run folder under slurm/, called a part, and resumes that part if it exists already. The
run's own files merge the parts, so neither a requeued job nor a killed `bench` loses a finished row.
"""

import itertools
import time
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from fastrnn_bench.measure.manager.runner import execute
from fastrnn_bench.measure.manager.session import new_run, resumed_run
from fastrnn_bench.measure.planning.config import parse_config
from fastrnn_bench.measure.planning.options import Options
from fastrnn_bench.measure.planning.task import Task
from fastrnn_bench.measure.progress import Observer
from fastrnn_bench.measure.slurm.queue import Queue
from fastrnn_bench.results.folder import MACHINE_COLUMNS, RUN, RunFolder, read_description
from fastrnn_bench.results.schema import Key, case_of
from fastrnn_bench.results.stats import Outcome

JOBS_FOLDER = "slurm"
MAX_POLL_INTERVAL_S = 15

_LOST_JOB_MESSAGE = "its Slurm job ended early"


@dataclass(frozen=True)
class SlurmRun:
    folder: RunFolder
    tasks: list[Task]
    queue: Queue
    overrides: Options  # the new values of the options that a resumed run may change

    def execute(self, progress: type[Observer], notify: Callable[[str], None]) -> None:
        """Measures the rows that the folder still lacks, including those that an earlier job lost."""
        self.folder.describe(complete=False)
        self.folder.forget(lambda row: row.message.startswith(_LOST_JOB_MESSAGE))
        self._merge(self._parts)
        jobs: dict[str, Path] = {}
        try:
            for part in filter(self._missing_rows, self._parts):
                jobs[self._submit(part, progress)] = part
            notify(f"Waiting for {len(jobs)} job{'s' * (len(jobs) != 1)} on {self.queue.partition}")
            self._wait(jobs, notify)
        except BaseException:
            if jobs:
                self.queue.cancel(jobs)
            raise
        finally:
            self._merge(jobs.values())

        for job, part in jobs.items():
            log = f"{JOBS_FOLDER}/logs/{job}_0_log.err"
            hint = f"see {log}" if (self.folder.path / log).exists() else f"job {job} left no log"
            for key in self._missing_rows(part):
                self.folder.record(key, Outcome(status="failed", message=f"{_LOST_JOB_MESSAGE}: {hint}"))
        self.folder.finish()

    @cached_property
    def _parts(self) -> dict[Path, list[Task]]:
        cases: dict[Key, list[Task]] = {}
        for task in self.tasks:
            cases.setdefault(case_of(self.folder.planned[task.key]), []).append(task)
        return {
            self.folder.path / JOBS_FOLDER / str(number): tasks for number, tasks in enumerate(cases.values(), start=1)
        }

    def _missing_rows(self, part: Path) -> list[Key]:
        return [task.key for task in self._parts[part] if self.folder.wants(task.key, task.rounds)]

    def _submit(self, part: Path, progress: type[Observer]) -> str:
        options, keys = self.folder.description["options"], {task.key for task in self._parts[part]}
        work = partial(_measure_part, options, self.overrides | Options.of(out=str(part.absolute())), keys, progress)
        name = f"bench-{self.folder.description['run_id']}-{part.name}"
        return self.queue.submit(name, part.with_name("logs"), options["device"] != "cpu", work)

    def _wait(self, jobs: dict[str, Path], notify: Callable[[str], None]) -> None:
        waiting, pauses = set(jobs), itertools.count(1)
        while waiting:
            time.sleep(min(next(pauses) / 4, MAX_POLL_INTERVAL_S))
            if ended := waiting - self.queue.unfinished(waiting):
                waiting -= ended
                self._merge(jobs[job] for job in ended)
                notify(f"{len(jobs) - len(waiting)} of {len(jobs)} jobs have ended")

    def _merge(self, parts: Iterable[Path]) -> None:
        for part in parts:
            if (part / RUN).exists():
                self.folder.take_rows(part)
                if not self.folder.description["machine"]:
                    self.folder.description["machine"] = read_description(part)["machine"]
                    self.folder.describe(complete=False)
        # A row that no job reaches still needs machine columns, so it gets those of the first job.
        machine = {name: self.folder.description["machine"].get(name, "unknown") for name in MACHINE_COLUMNS}
        self.folder.planned = {key: replace(row, **machine) for key, row in self.folder.planned.items()}
        self.folder.save()


def _measure_part(options: dict[str, Any], flags: Options, keys: Collection[Key], progress: type[Observer]) -> None:
    """The body of a job: measures those rows into the folder `flags.out`."""
    started = flags.out is not None and Path(flags.out, RUN).exists()
    with resumed_run(flags, None) if started else new_run(flags, parse_config(options), command="") as (plan, folder):
        execute(plan.only(keys), folder, progress)
