"""`Workload`: a computation that several models implement, such as an LSTM."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fastrnn_bench.models.case import Case
from fastrnn_bench.models.definition import ModelDef
from fastrnn_bench.models.precision import Precision
from fastrnn_bench.models.problem import Problem


@dataclass(frozen=True, kw_only=True, eq=False)
class Workload:
    """The models of one workload get the same tensors, and are compared with the same reference and baseline."""

    name: str
    outputs: tuple[str, ...]  # the names of the tensors in a forward pass's flattened result, if they are fixed
    make_problem: Callable[[Case], Problem]  # the seeded problem, in fp32 on the CPU. The functions below get its kind
    # Adds what only running the problem can show, once it has its dtype and device.
    inspect: Callable[[Any, Precision], Problem] = lambda problem, precision: problem
    # A plain torch loop that shares no code with any model. In fp64 it gives the ground truth, and at a case's own
    # precision its error sets the tolerance. It must stay naive: a cleverer loop rounds less than a correct model may.
    reference: Callable[[Any], ModelDef] | None
    # For a workload with thresholds, such as ReLU's at 0. Given a margin, it returns variants of the reference. Between
    # them, they put every value that lies within that margin of a threshold on its other side.
    across_thresholds: Callable[[Any, float], Sequence[Callable[[Any], ModelDef]]] = lambda problem, margin: ()
    is_whole_model: bool = False  # `reference` is then the model itself, whose recurrent layers the check runs in fp64
    baseline: str = ""  # the model that speed-ups are relative to
    caveat: str = ""  # how this workload does less work than its name or its group suggests
    caveat_holds: Callable[[Case], bool] = lambda case: True
    fixed_sizes: Mapping[str, int] = field(default_factory=dict)  # sizes that override the options
    default_batch: int | None = None  # replaces the usual default

    def caveat_at(self, case: Case) -> str:
        return self.caveat if self.caveat_holds(case) else ""

    def baseline_at(self, case: Case) -> str:
        """A workload that does less work has no baseline, so it gets no speed-up."""
        return "" if self.caveat_at(case) else self.baseline
