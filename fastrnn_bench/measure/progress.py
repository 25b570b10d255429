"""What a run reports while it goes."""

import warnings
from collections.abc import Sequence
from contextlib import ExitStack

from fastrnn_bench.measure.planning.task import Task
from fastrnn_bench.text import printable


class Observer(ExitStack):
    """Is entered for the time of a run. This one shows only failures, as warnings, and the command line's has a bar."""

    def __init__(self, steps: int) -> None:
        """`steps` is the number of rounds of all rows."""
        super().__init__()

    def precompiling(self, queued: int, running: Sequence[tuple[Task, float]]) -> None:
        """Called again and again, with the number of builds not yet begun, and the seconds of each current one."""

    def row_started(self, task: Task, round_number: int) -> None:
        """Called for each round of each row, even if the row turns out to need no work."""

    def model_raised(self, task: Task, traceback: str) -> None:
        warnings.warn(printable(f"{task.model} failed:\n{traceback}"), stacklevel=4)
