"""The persistent engine: each program loads its weights once, and keeps them in shared memory for all T steps."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from .._compat.triton import INTERPRETED, jit, tl
from ..compiler.backend import Product
from ..device.matmul import (
    dot,
    join_gates,
    load_operand_slice,
    load_weight_slice,
    packed_slice_at,
    reduce_partial_sums,
    send_partial_sums,
    split_gates,
)
from ..device.spec import Config, Problem, Shape, Slices, Spec
from ..device.sync import Workspace, arrive, wait
from ..gpu import Gpu
from ..sizes import KB, MMA_ALIGN, next_power_of_2, power_of_2_slices, slice_starts
from .cooperative import (
    Candidates,
    CooperativeEngine,
    barrier_workspace,
    buffer_sizes,
    gate_rows,
    time_in_plain_triton,
    would_exhaust_tensor_memory,
)
from .engine import Launch, Plan

MAX_TENSOR_ELEMENTS = 1 << 20  # Triton's limit
# The tensor cores round their sums towards zero. In strict fp32, Triton starts each slice's sum from zero and joins the
# slices by ordinary additions, so narrow slices keep that bias below fp32's own error.
WIDEST_STRICT_SLICE = 64


@jit
def _load_slices(matrix, workspace, TRANSPOSE: tl.constexpr, P: tl.constexpr):
    """Triton keeps a loaded operand in shared memory, but spills a computed one. So rounded weights go through a copy.

    The copy is already transposed, because on sm_90 Triton 3.6 gives a silently wrong product for the transpose of a
    loaded TF32 tile (seen at 64 x 512).
    """
    weights = ()
    for n in tl.static_range(len(P.slices.widths)):
        part = load_weight_slice(matrix, P.slices.starts[n], P.slices.widths[n], P)
        if TRANSPOSE:
            part = tl.trans(part)
        if P.config.rounds_to_tf32:
            copy = packed_slice_at(workspace, P.slices.starts[n], part.shape[0], part.shape[1], P)
            tl.store(copy, part)
            tl.debug_barrier()  # each thread loads what other threads stored
            part = tl.load(copy)
        weights += (part,)
    return weights


@jit
def load_weights(matrix, workspace, P: tl.constexpr):
    return _load_slices(matrix, workspace, False, P)


@jit
def matmul(weights, operand, published, workspace, sync_step, tile, P: tl.constexpr):
    wait(workspace, sync_step, P)
    parts = ()
    for n in tl.static_range(len(P.slices.widths)):
        parts += (load_operand_slice(published, P.slices.starts[n], P.slices.widths[n], tile, P),)
    product = tl.zeros((P.slices.weight_rows, P.shape.BB), tl.float32)
    for n in tl.static_range(len(P.slices.widths)):
        product = dot(weights[n], parts[n], product, P)
    return split_gates(tl.trans(product), P)


@jit
def load_weights_bwd(matrix, workspace, P: tl.constexpr):
    return _load_slices(matrix, workspace, True, P)


@jit
def start_matmul_bwd(weights, d_gates, workspace, sync_step, tile, P: tl.constexpr):
    d = tl.trans(join_gates(d_gates, weights[0].dtype, tile, P))
    for n in tl.static_range(len(P.slices.widths)):
        send_partial_sums(dot(weights[n], d, None, P), P.slices.starts[n], workspace, sync_step, P)
    arrive(workspace, True, P)
    return 0.0


@dataclass(frozen=True, kw_only=True)
class PersistentSlices(Slices):
    widths: tuple[int, ...]  # the columns are cut into slices whose widths are powers of two
    starts: tuple[int, ...]


class Persistent(CooperativeEngine):
    name = "persistent"
    weights_location = "stay in shared memory"

    load_weights = load_weights
    matmul = matmul
    load_weights_bwd = load_weights_bwd
    start_matmul_bwd = start_matmul_bwd
    finish_matmul_bwd = reduce_partial_sums

    def plan(self, problem: Problem, B: int, gpu: Gpu | None) -> Plan | None:
        if gpu is not None or not problem.cell.products:
            return super().plan(problem, B, gpu)
        BH = next_power_of_2(problem.head_width)
        S = self.spec(problem, 16, BH, 4)
        if problem.gates_padded * BH**2 > MAX_TENSOR_ELEMENTS or S.config.needs_sync:
            return None
        reason = "Triton's interpreter runs programs one after another, so none may wait for another"
        return self.independent_plan(S, problem, B, 0, 0, reason)

    def candidates(self, problem: Problem, gpu: Gpu, backward: bool) -> Candidates:
        row_bytes = [product.K * problem.element_size for product in problem.cell.products]
        avoids = would_exhaust_tensor_memory(problem, gpu)
        # These are the times at H 512. About half of each is the barrier, which does not grow with H.
        for rows, BB, times in (64, 16, (2.5, 3.9)), (128, 16, (3.1, 4.4)), (128, 32, (4.3, 6.7)):
            if (BH := rows // problem.gates_padded) >= MMA_ALIGN:
                # Four warps are faster forward (2.2 against 2.5), unless the operand spills their registers.
                warps = 4 if rows == 64 and not backward and max(row_bytes) <= KB else 8
                S = self.spec(problem, BB, BH, warps, avoids_tensor_memory=avoids)
                yield S, time_in_plain_triton(S, sum(times[backward] * (1 + size / KB) / 2 for size in row_bytes))

    def configure(self, shape: Shape, products: Sequence[Product], **choices: int) -> tuple[Config, list[Slices]]:
        slices: list[Slices] = []
        for product in products:
            widest = WIDEST_STRICT_SLICE if shape.precision == "fp32" else product.K_aligned
            widths = power_of_2_slices(0, product.K_aligned, widest)
            rows = gate_rows(shape, product)
            slices.append(PersistentSlices(**rows, K_padded=sum(widths), widths=widths, starts=slice_starts(widths)))
        config = Config(
            needs_sync=shape.needs_sync,
            rounds_to_tf32=shape.precision == "tf32" and not INTERPRETED,
            avoids_tensor_memory=bool(choices.get("avoids_tensor_memory")),
            **buffer_sizes(shape, slices),
        )
        return config, slices

    def shared_bytes(self, S: Spec, backward: bool) -> int:
        """The weights of all products stay, and each product in turn needs room for its operand and its result."""
        shape, weights, passing = S.shape, 0, []
        copies = 2 if shape.precision == "fp32" else 1  # strict fp32 multiplies each operand as two TF32 numbers
        size = (2 if shape.precision in ("fp16", "bf16") else 4) * copies
        for slices in (P.slices for P in S.products):
            weights += slices.weight_rows * slices.K_padded * size
            if backward:  # the operand is still needed while a slice's result changes layout, unless it is the last
                operand, partial = shape.BB * slices.weight_rows * size, shape.BB * slices.widths[0] * 4 * copies
                passing.append(operand * (len(slices.widths) > 1) + max(operand, partial))
                if shape.precision == "fp32" and slices.widths[-1] < slices.widths[0]:
                    passing[-1] += operand  # Triton 3.6 makes another copy for a narrower slice
            else:  # the operand's memory is reused for the result's change of layout
                passing.append(shape.BB * max(slices.K_padded * size, slices.weight_rows * 4))
        return int(weights + max(passing) + KB)

    def workspace(self, planned: Launch, like: Tensor, backward: bool) -> Workspace:
        return barrier_workspace(planned, like, backward, packs_weights=planned.spec.config.rounds_to_tf32)


PERSISTENT = Persistent()
