"""What the manager and a worker send each other."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from fastrnn_bench.measure.planning.task import Task
from fastrnn_bench.results.stats import Outcome

Job = Literal["measure", "precompile", "preload", "verify", "profile"]  # each is a method of the worker's JobRunner
NO_ROOM = "no room"  # the message of a `preload` once the worker holds all the memory that it may


class Request(NamedTuple):
    job: Job
    task: Task
    serialized_model: bytes | None  # None if the worker can import the model, or has received it already


@dataclass(frozen=True)
class Reply:
    outcome: Outcome
    traceback: str = ""
    uncapturable: bool = False  # CUDA graph capture failed
    restart_worker: bool = False  # the process's CUDA state may be broken
