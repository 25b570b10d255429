"""Multiplies an operand by a program's weights, slice by slice.

Each warp loads its rows of the operand into registers, `ahead` slices before the tensor cores need them. The first
`resident` slices of the weights stay in shared memory. The others come from a packed copy in `workspace.weights`,
through a ring of buffers. Only those make a program's warps wait for each other.

Two warpgroups that start together stay together, and then want the tensor cores, the loads and the arithmetic at the
same time. With `takes_turns`, each starts a product only when the other is halfway through its own.

Both factors have 16 bits. In TF32 they are scaled fp16, as in engines/gluon/mma.py. Only x and its weights,
where the loop projects x, keep their 32 bits.
"""

from __future__ import annotations

from ..._compat.triton import (
    async_load,
    commit_loads,
    constexpr_function,
    fence_async_shared,
    gl,
    gluon_jit,
    mma_v2,
    tl,
    wait_for_loads,
    warpgroup_mma,
)
from ...device.scaling import exponent, scales
from ..gluon.layouts import arange_2d
from ..gluon.mma import opaque_zero
from .layouts import copy_layout, factor_layout, product_layout, shared_layout, to_product_order


@gluon_jit
def keep_weights(load_slice: gl.constexpr, matrix, workspace, P: gl.constexpr):
    """`load_slice(matrix, n, P)` gives [parts * BH, BK]. Returns the shared memory, and the inverses of the scales."""
    dtype: gl.constexpr = gl.float16 if P.config.scales else matrix.dtype.element_ty
    scale, inverse = _weight_scales(load_slice, matrix, P)
    weights = gl.allocate_shared_memory(
        dtype, [P.slices.weight_buffers, P.slices.weight_rows, P.config.BK], shared_layout(P)
    )
    for first in range(0, P.slices.count, P.slices.batch):
        blocks = _load_batch(load_slice, matrix, first, P)
        for i in gl.static_range(P.slices.batch):
            n = gl.minimum(first + i, P.slices.count - 1)
            block = (blocks[i] * scale).to(dtype) if P.config.scales else blocks[i]
            weights.index(gl.minimum(n, P.slices.resident)).store(block)
            if P.slices.resident < P.slices.count:  # noqa: SIM102 (only this condition is known at compile time)
                if n >= P.slices.resident:
                    gl.store(_packed(workspace, n, P), weights.index(P.slices.resident).load(copy_layout(P)))
    if P.config.uses_wgmma:
        fence_async_shared()  # the threads' stores come before the tensor cores' reads
    tl.debug_barrier()
    if P.config.takes_turns and P.product.index == 0:
        _run(_turn_ptx("setp.eq.u32 p, $0, 1; @p bar.arrive 8, 256;"))  # the first warpgroup begins
    return weights, inverse


@gluon_jit
def start_streaming(weights, workspace, P: gl.constexpr):
    """Starts the copies of the weights, which need not wait for the operand."""
    if P.slices.resident < P.slices.count:
        zero = opaque_zero()
        for n in gl.static_range(P.slices.resident, P.slices.weight_buffers - 1):
            _copy_weights(weights, n, zero, workspace, P)


@gluon_jit
def start_loading(load: gl.constexpr, source, P: gl.constexpr):
    """The loads of the operand's first slices, for a caller who has other work to do before `multiply`."""
    started = ()
    for n in gl.static_range(P.slices.ahead):
        started += (load(source, n, P),)
    return started


@gluon_jit
def multiply(weights, loaded, load: gl.constexpr, source, to_left: gl.constexpr, context, workspace, P: gl.constexpr):
    """`load(source, n, P)` loads slice n, and `to_left(that, context, n, P)` makes a left factor of it.

    `loaded` is what `start_loading` gave, or empty.
    """
    COUNT: gl.constexpr = P.slices.count
    RING: gl.constexpr = P.slices.weight_buffers - P.slices.resident
    if len(loaded) == 0:
        loaded = start_loading(load, source, P)
    product = gl.zeros((P.shape.BB, P.slices.weight_rows), gl.float32, product_layout(P))
    zero = opaque_zero()  # it keeps the slices' addresses from being computed once for all steps, and spilled
    if P.config.takes_turns:
        _run(_turn_ptx("add.u32 $0, $0, 8; bar.sync $0, 256;"))
    for n in gl.static_range(COUNT):
        if n + P.slices.ahead <= COUNT:
            sync_warp()  # or else ptxas delays the loads, to save registers
        if n >= P.slices.resident:
            wait_for_loads(RING - 2)
            if P.config.uses_wgmma:
                fence_async_shared()  # the threads' copies come before the tensor cores' reads
            tl.debug_barrier()  # every thread's copies have arrived
        left, right = to_left(loaded[n], context, n, P), weights.index(_weight_buffer(n, P) + zero).permute((1, 0))
        if not P.config.uses_wgmma:
            product = mma_v2(left, right.load(factor_layout(1, P)), product)
        elif n + 1 < COUNT:
            product = warpgroup_mma(left, right, product, use_acc=n > 0, is_async=True)
            _run("wgmma.wait_group.sync.aligned 1;")  # after Gluon's own wait, the warpgroups wait for each other
        else:
            product = warpgroup_mma(left, right, product, use_acc=n > 0)
        if n + P.slices.ahead < COUNT:
            loaded += (load(source, n + P.slices.ahead, P),)
        if P.config.takes_turns and n == (COUNT - 1) // 2:
            _run(_turn_ptx("sub.u32 $0, 9, $0; bar.arrive $0, 256;"))
        if n >= P.slices.resident:
            if n + RING - 1 < COUNT:
                tl.debug_barrier()  # every warp has finished with the slice before this one
                _copy_weights(weights, n + RING - 1, zero, workspace, P)
            else:
                commit_loads()
    if RING > 0:
        tl.debug_barrier()  # the next step refills the ring, and a slower warp may still be reading it
    return product


@gluon_jit
def sync_warp():
    _run("bar.warp.sync -1;")


@gluon_jit
def _run(PTX: gl.constexpr):
    gl.inline_asm_elementwise(PTX, "=r", [], gl.int32, False, 1)


@constexpr_function
def _turn_ptx(instructions):
    """They find the warpgroup's index in $0. Warpgroup n waits for its turn at barrier 8 + n."""
    return f"{{ .reg .pred p; mov.u32 $0, %tid.x; shr.u32 $0, $0, 7; {instructions} }}"


@gluon_jit
def _copy_weights(weights, n: gl.constexpr, zero, workspace, P: gl.constexpr):
    async_load(weights.index(_weight_buffer(n, P) + zero), _packed(workspace, n + zero, P), cache_modifier=".cg")
    commit_loads()


@constexpr_function
def _weight_buffer(n, P):
    resident = int(P.slices.resident)
    return n if n < resident else resident + (n - resident) % (int(P.slices.weight_buffers) - resident)


@gluon_jit
def _packed(workspace, n, P: gl.constexpr):
    """Programs that own the same units write the same values here, and each reads only what it has itself written."""
    ROWS: gl.constexpr = P.slices.weight_rows
    BK: gl.constexpr = P.config.BK
    copy = workspace.weights + (gl.program_id(0) * P.shape.products + P.product.index) * P.config.packed_size
    offsets = arange_2d(ROWS, 0, copy_layout(P)) * BK + arange_2d(BK, 1, copy_layout(P))
    return copy + (n - P.slices.resident) * ROWS * BK + offsets


@gluon_jit
def _load_batch(load_slice: gl.constexpr, matrix, first, P: gl.constexpr):
    """Several slices of the weights, so that their trips to memory overlap. The last slice fills the last batch."""
    blocks = ()
    for n in gl.static_range(P.slices.batch):
        blocks += (to_product_order(load_slice(matrix, gl.minimum(first + n, P.slices.count - 1), P), P),)
    return blocks


@gluon_jit
def _weight_scales(load_slice: gl.constexpr, matrix, P: gl.constexpr):
    """A scale for each row, and their inverses, which stay in shared memory to save registers."""
    if P.config.scales:
        exponents = 0 * exponent(to_product_order(load_slice(matrix, 0, P), P))
        for first in range(0, P.slices.count, P.slices.batch):
            blocks = _load_batch(load_slice, matrix, first, P)
            for n in gl.static_range(P.slices.batch):
                exponents = gl.maximum(exponents, exponent(blocks[n]))
        scale, inverse = scales(gl.max(exponents, 1))
        LAYOUT: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
        return scale[:, None], gl.allocate_shared_memory(gl.float32, [P.slices.weight_rows], LAYOUT, inverse)
    else:
        return 1.0, 1.0
