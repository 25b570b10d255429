"""The unit of work that a worker is sent."""

from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

from fastrnn_bench.models.case import Case
from fastrnn_bench.results.schema import KEY, Key

Build = tuple[str, Case, bool]


@dataclass(frozen=True, kw_only=True)
class Task:
    """One row of the results, and how to measure it. A count of None leaves it to the time budget."""

    model: str
    case: Case
    launch: str
    phase: str
    case_name: str = ""
    rounds: int = 1
    warmup: int | None = None
    nloops: int | None = None
    timeout: float
    idle_workers: int = 0  # the run's other processes on the GPU, which wait for their rounds

    @property
    def autograd(self) -> bool:
        return self.phase != "inference"

    @property
    def backward(self) -> bool:
        return self.phase in ("backward", "train", "step")

    @property
    def build(self) -> Build:
        """A model is built once for inference and once for autograd: compilers specialise on what they see first."""
        return self.model, self.case, self.autograd

    @property
    def columns(self) -> dict[str, Any]:
        """The columns that tell this row from the others."""
        values = asdict(self.case) | {"variant": self.case.variant}
        values |= {"model": self.model, "launch": self.launch, "phase": self.phase}
        return {name: values[name] for name in KEY}

    @cached_property
    def key(self) -> Key:
        return tuple(self.columns.values())
