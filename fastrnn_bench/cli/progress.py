"""Shows a run's progress on stderr: a bar on a terminal, and otherwise a line for each round."""

from __future__ import annotations

from typing import TYPE_CHECKING, Self

from fastrnn_bench.text import printable

if TYPE_CHECKING:
    from fastrnn_bench.measure.planning.task import Task


class ProgressBar:
    def __init__(self, steps: int) -> None:
        from rich.console import Console
        from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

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
        self._bar = self._progress.add_task("", total=steps)
        self._round_number = 0
        self._reported: set[str] = set()

    def __enter__(self) -> Self:
        self._progress.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._progress.stop()

    def precompiling(self) -> None:
        self._progress.update(self._bar, description="compiling")
        if not self._console.is_terminal:
            self._console.print("Compiling")

    def row_started(self, task: Task, round_number: int) -> None:
        self._progress.update(self._bar, advance=1, description=f"round {round_number}: {task.model}, {task.phase}")
        if round_number != self._round_number and not self._console.is_terminal:
            self._console.print(f"Round {round_number}")
        self._round_number = round_number

    def model_raised(self, task: Task, traceback: str) -> None:
        if task.model not in self._reported:
            self._reported.add(task.model)
            self._console.print(printable(f"{task.model} failed:\n{traceback}"))
