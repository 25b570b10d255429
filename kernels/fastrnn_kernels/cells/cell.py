"""What a cell gives the engines."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor


@dataclass(frozen=True, eq=False, kw_only=True)
class Cell:
    """The pointwise mathematics of one step. Engines add the matmuls, biases, norms, masks and the loop.

    `wx` and `rh` hold one fp32 tile for each gate: the results of the input's matmul and of the recurrent one.

        step_fwd(wx, rh, old) -> new, gates
        step_bwd(gates, old, d_new, d_gate) -> d_wx, d_rh, d_old

    `old` and `new` are h, unless the cell has a memory c. Then they are c, and a second half makes h from it,
    so that an engine can normalise c in between:

        output(gates, c) -> h
        output_slopes(gates, c) -> what dh is multiplied by to give dc, and to give d_gate

    `gates` is the cell's own: engines only pass it on. `plain_step` and `plain_output` are the
    same two functions on torch tensors.
    """

    name: str
    gates: int  # at most 4
    additive: bool = True  # the cell reads only wx + rh, so one saved tensor and one gradient serve for both
    diagonal: bool = False  # the recurrent weight is a vector, so units never read each other
    step_fwd: Any
    step_bwd: Any
    output: Any = None
    output_slopes: Any = None
    plain_step: Callable[[Sequence[Tensor], Sequence[Tensor], Tensor], tuple[Tensor, Any]]
    plain_output: Callable[[Any, Tensor], Tensor] | None = None

    @property
    def has_c(self) -> bool:
        return self.plain_output is not None
