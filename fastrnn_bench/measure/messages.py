"""What the manager and a worker send each other."""

from dataclasses import dataclass
from typing import Literal

from fastrnn_bench.results.stats import Outcome

Job = Literal["measure", "precompile", "preload", "verify", "profile"]  # each is a method of the worker's JobRunner
NO_ROOM = "no room"  # the message of a `preload` once the worker holds all the memory that it may


@dataclass(frozen=True)
class Reply:
    outcome: Outcome
    traceback: str = ""
    uncapturable: bool = False  # CUDA graph capture failed
    restart_worker: bool = False  # the process's CUDA state may be broken
