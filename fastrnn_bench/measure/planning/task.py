"""The unit of work that the manager sends to a worker."""

from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

from fastrnn_bench.models.case import Case
from fastrnn_bench.results.schema import KEY, Key

BuildKey = tuple[str, Case, bool]  # tasks with the same key can share one built model


@dataclass(frozen=True, kw_only=True)
class Task:
    """One row of the results, and how to measure it. Where a count is None, a time budget decides it."""

    model: str
    case: Case
    launch: str
    phase: str
    case_name: str = ""
    rounds: int = 1
    warmup: int | None = None
    nloops: int | None = None
    timeout: float
    idle_workers: int = 0  # how many of the run's other workers are waiting on the GPU for their rounds

    @property
    def autograd(self) -> bool:
        return self.phase != "inference"

    @property
    def backward(self) -> bool:
        return self.phase in ("backward", "train", "step")

    @property
    def build_key(self) -> BuildKey:
        """Inference gets a build of its own, because compilers specialise on the grad mode that they see first."""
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
