"""The persistent engine: each program loads its weights once, and keeps them in shared memory for all T steps."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from .._compat import INTERPRETED, jit, tl
from ..device.matmul import (
    dot,
    join_gates,
    load_h_slice,
    load_weight_slice,
    packed_slice_at,
    reduce_partial_dh,
    send_partial_dh,
    split_gates,
)
from ..device.spec import CellSpec, Config, Recurrence, Shape, Spec
from ..device.sync import Workspace, arrive, wait
from ..planning.gpu import Gpu
from ..sizes import KB, MMA_ALIGN, next_power_of_2, power_of_2_slices, slice_starts
from .cooperative import Candidates, CooperativeEngine, barrier_workspace, would_exhaust_tensor_memory
from .engine import Launch, Plan

MAX_TENSOR_ELEMENTS = 1 << 20  # Triton's limit


@jit
def _load_slices(weight_hh, workspace, TRANSPOSE: tl.constexpr, S: tl.constexpr):
    """Triton keeps a loaded operand in shared memory, but spills a computed one. So rounded weights go through a copy.

    The copy is already transposed, because on sm_90 Triton 3.6 gives a silently wrong product for the transpose of a
    loaded TF32 tile (seen at 64 x 512).
    """
    weights = ()
    for n in tl.static_range(len(S.config.widths)):
        part = load_weight_slice(weight_hh, S.config.starts[n], S.config.widths[n], S)
        if TRANSPOSE:
            part = tl.trans(part)
        if S.config.rounds_to_tf32:
            copy = packed_slice_at(workspace, S.config.starts[n], part.shape[0], part.shape[1], S)
            tl.store(copy, part)
            tl.debug_barrier()  # each thread loads what other threads stored
            part = tl.load(copy)
        weights += (part,)
    return weights


@jit
def load_weights(weight_hh, workspace, S: tl.constexpr):
    return _load_slices(weight_hh, workspace, False, S)


@jit
def matmul(weights, h, published, workspace, sync_step, tile, S: tl.constexpr):
    wait(workspace, 0, sync_step, S)
    state = ()
    for n in tl.static_range(len(S.config.widths)):
        state += (load_h_slice(published, S.config.starts[n], S.config.widths[n], tile, S),)
    product = tl.zeros((S.shape.weight_rows, S.shape.BB), tl.float32)
    for n in tl.static_range(len(S.config.widths)):
        product = dot(weights[n], state[n], product, S)
    return split_gates(tl.trans(product), S)


@jit
def load_weights_bwd(weight_hh, workspace, S: tl.constexpr):
    return _load_slices(weight_hh, workspace, True, S)


@jit
def start_matmul_bwd(weights, d_rh, workspace, sync_step, tile, S: tl.constexpr):
    d = tl.trans(join_gates(d_rh, weights[0].dtype, tile, S))
    for n in tl.static_range(len(S.config.widths)):
        send_partial_dh(dot(weights[n], d, None, S), S.config.starts[n], workspace, sync_step, S)
    arrive(workspace, 0, True, S)


@dataclass(frozen=True, kw_only=True)
class PersistentConfig(Config):
    K_padded: int  # the number of the weights' columns
    widths: tuple[int, ...]  # the columns are cut into slices whose widths are powers of two
    starts: tuple[int, ...]


class Persistent(CooperativeEngine):
    name = "persistent"
    weights_location = "stay in shared memory"

    load_weights = load_weights
    matmul = matmul
    load_weights_bwd = load_weights_bwd
    start_matmul_bwd = start_matmul_bwd
    finish_matmul_bwd = reduce_partial_dh

    def plan(self, recurrence: Recurrence, B: int, gpu: Gpu | None) -> Plan | None:
        if gpu is not None or recurrence.cell.diagonal:
            return super().plan(recurrence, B, gpu)
        BH = max(MMA_ALIGN, next_power_of_2(recurrence.H))
        if recurrence.gates_padded * BH**2 > MAX_TENSOR_ELEMENTS:
            return None
        reason = "Triton's interpreter runs programs one after another, so none may wait for another"
        return self.independent_plan(self.spec(recurrence, 16, BH, 4), recurrence, B, 0, reason)

    def candidates(self, recurrence: Recurrence, gpu: Gpu, backward: bool) -> Candidates:
        row_bytes = recurrence.H * recurrence.element_size
        avoids = would_exhaust_tensor_memory(recurrence, gpu)
        # These are the times at H 512. About half of each is the barrier, which does not grow with H.
        for rows, BB, times in (64, 16, (2.5, 3.9)), (128, 16, (3.1, 4.4)), (128, 32, (4.3, 6.7)):
            # Four warps are faster forward (2.2 against 2.5), unless the h that they gather spills their registers.
            warps = 4 if rows == 64 and not backward and row_bytes <= KB else 8
            S = self.spec(recurrence, BB, rows // recurrence.gates_padded, warps, avoids_tensor_memory=avoids)
            yield S, times[backward] * (1 + row_bytes / KB) / 2

    def configure(self, shape: Shape, cell: CellSpec, **choices: int) -> PersistentConfig:
        widths = power_of_2_slices(0, shape.H_padded, shape.H_padded)
        return PersistentConfig(
            needs_sync=shape.tiles > 1,
            rounds_to_tf32=shape.precision == "tf32" and not INTERPRETED,
            avoids_tensor_memory=bool(choices.get("avoids_tensor_memory")),
            K_padded=shape.H_padded,
            widths=widths,
            starts=slice_starts(widths),
        )

    def shared_bytes(self, S: Spec, backward: bool) -> int:
        shape, config = S.shape, S.config
        copies = 2 if shape.precision == "fp32" else 1  # strict fp32 multiplies each operand as two TF32 numbers
        size = (2 if shape.precision in ("fp16", "bf16") else 4) * copies
        weights = shape.weight_rows * config.K_padded * size
        if not backward:  # the operand's memory is reused for the product's change of layout
            return weights + shape.BB * max(config.K_padded * size, shape.weight_rows * 4) + KB
        # The operand is still needed while a slice's partial dh changes layout, unless that slice is the last.
        operand, partial = shape.BB * shape.weight_rows * size, shape.BB * config.widths[0] * 4 * copies
        return weights + operand * (len(config.widths) > 1) + max(operand, partial) + KB

    def workspace(self, planned: Launch, like: Tensor, backward: bool) -> Workspace:
        return barrier_workspace(planned, like, backward, packs_weights=planned.spec.config.rounds_to_tf32)


PERSISTENT = Persistent()
