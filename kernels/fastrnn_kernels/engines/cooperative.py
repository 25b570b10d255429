"""The base of the engines whose programs wait for each other, and so must all be resident at once.

Times are microseconds for one step of one pass. Each engine's formulas are fitted to an H100, and serve to rank its
specs on any GPU. A pair in a comment is forward + backward, for an LSTM in fp16 unless it says otherwise.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from ..compiler.backend import Product
from ..gpu import Gpu
from ..sizes import MB, cdiv, next_power_of_2
from ..spec import Problem, Shape, Slices, Spec
from .engine import CALL_TIME, Engine, Launch, Plan

Candidates = Iterator[tuple[Spec, float]]  # each spec with the time of its step


class CooperativeEngine(Engine):
    weights_location: str  # ends the sentence "The recurrent weights ..."
    max_directions = 2  # in one launch, where each direction gets half of the GPU

    def candidates(self, problem: Problem, gpu: Gpu, backward: bool) -> Candidates:
        raise NotImplementedError

    def shared_bytes(self, S: Spec, backward: bool) -> int:
        """An upper bound on the compiled kernel's shared memory. The tests hold it against the compiler's figure."""
        raise NotImplementedError

    def plan(self, problem: Problem, B: int, gpu: Gpu | None) -> Plan | None:
        if gpu is None or not problem.cell.products:
            return None
        forward, forward_time = self._fastest(problem, B, gpu, backward=False)
        backward, backward_time = self._fastest(problem, B, gpu, backward=True)
        if forward is None or backward is None:
            return None
        shape = forward.spec.shape
        reason = (
            f"{problem.weight_bytes / MB:.3g} MiB of recurrent weights {self.weights_location}, forward in "
            f"{shape.programs} x {forward.grid_rows} programs of {shape.BH} units and {shape.BB} batch rows"
        )
        reason += ", for both directions at once" * forward.bidirectional
        # Each pass clears its workspace, starts its kernel, and loads the weights at 2.5 TB/s.
        fixed = 2 * (2 * CALL_TIME + problem.weight_bytes / 2.5e6)
        return Plan(forward, backward, problem, forward_time + backward_time, reason, fixed, forward_time)

    def _fastest(self, problem: Problem, B: int, gpu: Gpu, backward: bool) -> tuple[Launch | None, float]:
        """The best launch for one pass, and its time. Groups of batch rows that do not fit at once run in waves.

        Every kernel that compiles can have one program on each multiprocessor. An engine may vouch for more.
        """
        best, least = None, math.inf
        for S, step_time in self.candidates(problem, gpu, backward):
            if self.shared_bytes(S, backward) > gpu.shared_bytes:
                continue
            places = gpu.room(S.config.cluster) * S.config.programs_per_multiprocessor
            for directions in range(1, min(problem.directions, self.max_directions) + 1):
                groups, room = cdiv(B, S.shape.BB), places // (S.shape.programs * directions)
                if room and (time := step_time * (waves := cdiv(groups, room)) / directions) < least:
                    best, least = Launch(S, cdiv(groups, waves), directions == 2), time
        return best, least


def gate_rows(shape: Shape, product: Product, min_rows: int = 1) -> dict[str, int]:
    """The fields of `Slices` that say how many gates a program's weights are padded to."""
    gates = max(next_power_of_2(product.G), min_rows // shape.BH)
    return {"gate_bits": gates.bit_length() - 1, "gates_padded": gates, "weight_rows": gates * shape.BH}


def buffer_sizes(shape: Shape, slices: Sequence[Slices]) -> dict[str, Any]:
    """The fields of `Config` that give each product the room that the largest needs."""
    units = max(shape.tiles * shape.BH, *(each.K_padded for each in slices))
    packed = max(each.weight_rows * each.K_padded for each in slices)
    return {"partials_size": shape.tiles * shape.BB * units, "packed_size": packed}


def stats_size(planned: Launch) -> int:
    """The number of floats in `Workspace.stats`."""
    shape = planned.spec.shape
    return planned.grid_rows * shape.gathers * 2 * shape.BB * shape.programs_padded * 2 if shape.programs > 1 else 0


def partials_size(planned: Launch) -> int:
    """The number of floats in `Workspace.partials` in the backward pass: two buffers for each product in each head."""
    S = planned.spec
    return int(planned.grid_rows * S.shape.heads * S.shape.products * 2 * S.config.partials_size)
