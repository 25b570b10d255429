"""The rows of results.csv and samples.csv, defined once for the writer, the reader and the reports."""

from dataclasses import dataclass, fields
from operator import attrgetter
from typing import Any, Literal, get_args

SCHEMA_VERSION = 1

Status = Literal["ok", "skipped", "oom", "wrong", "failed", "timeout"]
STATUSES: tuple[str, ...] = get_args(Status)
FAULTS = ("wrong", "failed", "timeout")  # the statuses that make a run exit with 1
DECISIONS = WORSE, NOT_WORSE, UNDECIDED = "worse", "not worse", "undecided"  # of one commit against another
NO_BACKWARD = "has no backward pass"  # the message of a row that is skipped for that

PRECISIONS = ("fp32", "tf32", "fp16", "bf16", "amp-fp16", "amp-bf16")
LAUNCHES = ("eager", "graph")
PHASES = ("inference", "forward", "backward", "train", "step")
SIZES = ("seq_len", "batch", "input_size", "hidden_size", "layers")

CASE = (*SIZES, "bidirectional", "variant", "precision")  # what the models in a ranking have in common
KEY = ("model", *CASE, "launch", "phase")  # identifies a row within a run


@dataclass(frozen=True, slots=True, kw_only=True)
class Row:
    """One model at one case, launch mode and phase. A number that was not measured is None, never 0."""

    schema_version: int = SCHEMA_VERSION
    run_id: str
    timestamp: str
    commit: str
    device_name: str
    torch_version: str
    triton_version: str
    group: str
    model: str
    backend: str = ""
    precision: str
    launch: str
    phase: str
    seq_len: int
    batch: int
    input_size: int
    hidden_size: int
    layers: int
    bidirectional: bool
    variant: str = ""
    status: Status = "ok"
    message: str = ""
    median_ms: float | None = None
    low_ms: float | None = None
    high_ms: float | None = None
    mean_ms: float | None = None
    std_ms: float | None = None
    rounds: int | None = None
    samples: int | None = None
    baseline: str = ""
    speedup: float | None = None
    peak_mem_mb: float | None = None
    setup_s: float | None = None
    rel_error: float | None = None
    case_name: str = ""
    caveat: str = ""


@dataclass(frozen=True, slots=True, kw_only=True)
class Finding:
    """One tensor of one check: a row of verify.csv, without the columns that identify the model and case."""

    check: str = ""
    tensor: str
    error: float | None = None
    tolerance: float | None = None  # None if there is no reference, so the tensor only has to be finite
    defect: str = ""  # why the error could not be measured

    @property
    def passed(self) -> bool:
        return not self.defect and (self.error is None or self.tolerance is None or self.error <= self.tolerance)

    def __str__(self) -> str:
        return f"{self.tensor} {self.defect or f'is off by {self.error:.1e} (tolerance {self.tolerance:.1e})'}"


ROW_TYPES: dict[str, Any] = {field.name: field.type for field in fields(Row)}
OPTIONAL_COLUMNS = ("case_name", "caveat")  # a file may lack these
SAMPLE_TYPES: dict[str, Any] = {name: ROW_TYPES[name] for name in ("run_id", *KEY)} | {"round": int, "time_ms": float}

Key = tuple[Any, ...]
key_of = attrgetter(*KEY)
case_of = attrgetter(*CASE)
