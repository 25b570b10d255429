"""Shows a run's progress on stderr: a bar on a terminal, and otherwise lines that say what it waits for."""

import time
from collections.abc import Sequence

import click

from fastrnn_bench.measure.planning.task import Task
from fastrnn_bench.measure.progress import Observer
from fastrnn_bench.text import printable

LINE_EVERY_S = 15
MAX_NAMES = 4


def say(line: str) -> None:
    click.echo(printable(line), err=True)


class ProgressBar(Observer):
    def __init__(self, steps: int) -> None:
        from rich.console import Console
        from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

        super().__init__(steps)
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._progress = Progress(
            BarColumn(),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            TextColumn("{task.description}", markup=False),
            console=self._console,
            transient=True,
            refresh_per_second=2,  # drawing competes with the model for the CPU
            disable=not self._console.is_terminal,
        )
        self.enter_context(self._progress)
        self._bar = self._progress.add_task("", total=steps)
        self._round_number, self._next_line_at = 0, 0.0
        self._reported: set[str] = set()

    def precompiling(self, queued: int, running: Sequence[tuple[Task, float]]) -> None:
        longest = sorted(running, key=lambda build: -build[1])[:MAX_NAMES]
        names = [f"{task.model}{_at_case(task)} ({seconds:.0f} s)" for task, seconds in longest]
        text = f"Compiling, with {queued + len(running)} left" + f": {', '.join(names)}" * bool(names)
        self._show(text)

    def row_started(self, task: Task, round_number: int) -> None:
        if round_number != self._round_number:
            self._round_number, self._next_line_at = round_number, 0.0
        self._progress.advance(self._bar)
        self._show(f"Round {round_number}: {task.model}{_at_case(task)}, {task.phase}")

    def model_raised(self, task: Task, traceback: str) -> None:
        if task.model not in self._reported:
            self._reported.add(task.model)
            self._console.print(printable(f"{task.model} failed:\n{traceback}"))

    def _show(self, text: str) -> None:
        self._progress.update(self._bar, description=printable(text))
        if not self._console.is_terminal and time.monotonic() >= self._next_line_at:
            self._console.print(printable(text))
            self._next_line_at = time.monotonic() + LINE_EVERY_S


def _at_case(task: Task) -> str:
    return "" if task.model.startswith(task.case_name) else f" at {task.case_name}"
