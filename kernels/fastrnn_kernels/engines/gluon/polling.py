"""Synchronisation without a counter: each thread polls the words that it needs until they are ready.

That takes one trip to the L2 cache, where a counter takes three. A word shows that it is ready in one of two ways:

- A sentinel. The host sets every bit of the buffer, which gives a NaN that `avoid_sentinel` keeps out of the data.
  Each word is written only once.
- A phase bit. The lowest bit of an fp32 word says which step wrote it. Two buffers alternate, so the bit flips at every
  second step. It starts at 1, and the host zeroes the buffers.

Each value carries its own ready flag, so no memory fence is needed. Both the stores and the polls are relaxed
atomics, because with plain accesses this would be a data race in PTX. A wait traps after `max_spins` polls.

A warp polls until all of its threads are ready. If each left the loop by itself, they would run what follows in turns,
and every shuffle would take a slow path.

A 16-bit operand is stored in halves and polled in words, each half with its own sentinel. PTX's memory model says
nothing about a race between accesses of two sizes. We rely on the hardware: the L2 cache serves both, and a load sees
an aligned 16-bit store whole or not at all. Nothing is assumed about the order of a word's two halves.
"""

from __future__ import annotations

from ..._compat.triton import constexpr_function, gl, gluon_jit
from .layouts import arange_2d


@gluon_jit
def avoid_sentinel(x):
    bits = x.to(gl.int16 if x.dtype.primitive_bitwidth == 16 else gl.int32, bitcast=True)
    return gl.where(bits == -1, -2, bits).to(bits.dtype).to(x.dtype, bitcast=True)  # another NaN


@gluon_jit
def with_phase(x, sync_step):
    return (x.to(gl.int32, bitcast=True) & -2 | _phase(sync_step)).to(gl.float32, bitcast=True)


@gluon_jit
def store_relaxed(pointers, values, mask, RUN: gl.constexpr, DUPLICATES: gl.constexpr):
    """Stores values that other programs poll for. Each thread stores RUN neighbouring values at once.

    Where several threads hold the same value, only the one whose index has none of the bits in DUPLICATES stores it.
    """
    BITS: gl.constexpr = values.dtype.primitive_bitwidth
    words = values.to(gl.int16 if BITS == 16 else gl.int32, bitcast=True).to(gl.int32)
    operands = [pointers, words, (0 * words + mask).to(gl.int32)]
    PTX: gl.constexpr = _store_ptx(RUN, BITS, DUPLICATES)
    gl.inline_asm_elementwise(PTX, _store_constraints(RUN), operands, gl.int32, False, RUN)


@gluon_jit
def operand_pointers(published, START: gl.constexpr, WIDTH: gl.constexpr, LAYOUT: gl.constexpr, tile, P: gl.constexpr):
    """One to each 16 bytes of WIDTH units of the group's operand.

    Rows and units past the end repeat the last real ones. Such rows are dropped, and such units have weight 0.
    """
    RUN: gl.constexpr = 128 // published.dtype.element_ty.primitive_bitwidth
    rows = gl.minimum(arange_2d(P.shape.BB, 0, LAYOUT), (tile.B - 1 - tile.first_row).to(gl.int32))
    units = gl.minimum(START + arange_2d(WIDTH // RUN, 1, LAYOUT) * RUN, P.product.K_aligned - RUN)
    return published + (rows * P.product.row_width + units)


@gluon_jit
def peek(pointers):
    """Starts loading 16 bytes at each pointer, as four words for `await_written`. They may not be ready yet."""
    PTX: gl.constexpr = "ld.relaxed.gpu.global.v4.b32 {$0, $1, $2, $3}, [$4];"
    return gl.inline_asm_elementwise(PTX, "=r,=r,=r,=r,l", [pointers], _ints(4), False, 1)


@gluon_jit
def await_written(pointers, peeked, S: gl.constexpr):
    """Takes [R, C] pointers to 16 bytes each, and returns the elements there once none is the sentinel.

    `peeked` is what `peek` returned for these pointers, or empty. A warp whose words are all ready loads no more.
    """
    dtype: gl.constexpr = pointers.dtype.element_ty
    a, b, c, d = _poll(pointers, 0, peeked, 4, 0, 1, dtype.primitive_bitwidth, S)
    words = gl.reshape(gl.join(gl.join(a, c), gl.join(b, d)), (a.shape[0], 4 * a.shape[1]))
    if dtype.primitive_bitwidth == 16:
        halves = gl.join(words.to(gl.int16), (words >> 16).to(gl.int16))
        return gl.reshape(halves, (words.shape[0], 2 * words.shape[1])).to(dtype, bitcast=True)
    else:
        return words.to(dtype, bitcast=True)


@gluon_jit
def await_pairs(pointers, sync_step, S: gl.constexpr):
    """Takes [R, C] pointers to 8 bytes each, and returns two fp32 [R, C] once all have this step's phase."""
    a, b = _poll(pointers, _phase(sync_step), (), 2, 0, 1, 0, S)
    return a.to(gl.float32, bitcast=True), b.to(gl.float32, bitcast=True)


@gluon_jit
def await_sum(pointers, TERMS: gl.constexpr, STRIDE: gl.constexpr, RUN: gl.constexpr, sync_step, S: gl.constexpr):
    """For each pointer, the sum of TERMS fp32 words that lie STRIDE apart, once all have this step's phase.

    Each thread loads from RUN neighbouring pointers at once.
    """
    words = _poll(pointers, _phase(sync_step), (), TERMS, STRIDE, RUN, 0, S)
    return sum_in_pairs([word.to(gl.float32, bitcast=True) for word in words])


@gluon_jit
def sum_in_pairs(terms):
    """In this order, few additions wait for each other."""
    for _ in gl.static_range(len(terms) - 1):
        pair = [terms[0] + terms[1]]
        terms = terms[2:] + pair
    return terms[0]


@gluon_jit
def _phase(sync_step):
    return (sync_step >> 1) + 1 & 1


@gluon_jit
def _poll(
    pointers,
    phase,
    peeked,
    WORDS: gl.constexpr,
    STRIDE: gl.constexpr,
    RUN: gl.constexpr,
    SENTINEL_BITS: gl.constexpr,
    S: gl.constexpr,
):
    """Polls WORDS words at each pointer. They lie STRIDE apart, or side by side if that is 0.

    They have a phase bit if SENTINEL_BITS is 0. It is one loop over all of a thread's pointers, so that their
    loads are in flight together.
    """
    COUNT: gl.constexpr = _per_thread(pointers.type)
    HAS_PACKED_MAX: gl.constexpr = SENTINEL_BITS == 16 and S.config.is_for_hopper
    CHECK: gl.constexpr = _check_ptx(COUNT, WORDS, SENTINEL_BITS, HAS_PACKED_MAX)
    PTX: gl.constexpr = _poll_ptx(COUNT, WORDS, STRIDE, RUN, len(peeked), CHECK, S)
    operands = pointers, gl.full(pointers.shape, 0, gl.int32, pointers.type.layout) + phase
    CONSTRAINTS: gl.constexpr = _poll_constraints(COUNT, WORDS, len(peeked))
    return gl.inline_asm_elementwise(PTX, CONSTRAINTS, operands + peeked, _ints(WORDS), False, COUNT)


@constexpr_function
def _per_thread(tensor_type):
    layout, count = tensor_type.layout, 1
    if isinstance(layout, gl.DistributedLinearLayout):
        return 1 << len(layout.reg_bases)
    axes = zip(tensor_type.shape, layout.size_per_thread, layout.threads_per_warp, layout.warps_per_cta, strict=True)
    for size, run, threads, warps in axes:
        count *= max(run, int(size) // (threads * warps))
    return count


@constexpr_function
def _ints(words):
    return (gl.int32,) * words


@constexpr_function
def _poll_constraints(pointers, words, peeked):
    return ",".join(["=&r"] * words * pointers + ["l"] * pointers + ["r"] * (1 + peeked) * pointers)


@constexpr_function
def _store_constraints(run):
    return ",".join(["=r"] * run + ["l"] * run + ["r"] * 2 * run)


@constexpr_function
def vector(operands, bits):
    """The type and the registers of one access to these operands."""
    registers = ", ".join(f"${index}" for index in operands)
    return (f"v{len(operands)}.b{bits}", f"{{{registers}}}") if len(operands) > 1 else (f"b{bits}", registers)


@constexpr_function
def _store_ptx(run, bits, duplicates):
    """The operands are `run` each of unused results, pointers, values and masks."""
    kind, values = vector(range(2 * run, 3 * run), bits)
    return (
        f"{{ .reg .pred p; .reg .b32 t; mov.u32 t, %tid.x; and.b32 t, t, {duplicates}; setp.eq.u32 p, t, 0;\n"
        f"setp.ne.and.u32 p, ${3 * run}, 0, p; @p st.relaxed.gpu.global.{kind} [${run}], {values}; }}"
    )


@constexpr_function
def _poll_ptx(pointers, words, stride, run, peeked, check, S):
    """The operands are the results, the pointers, the phases and any peeked words.

    The results are word 0 of every pointer, then word 1, and so on. The peeked words have that order too.
    """
    results = words * pointers
    lines = ["{ .reg .pred p; .reg .b32 m, n, t; .reg .b16 low, high; mov.b32 n, 0;"]
    if peeked:
        lines += [f"mov.b32 ${word}, ${results + 2 * pointers + word};" for word in range(results)]
        lines += [check, "vote.sync.any.pred p, p, -1; @!p bra.uni READY;"]
    elif delay := int(S.config.poll_delay):
        lines += ["mov.u32 t, %clock; EARLY: mov.u32 m, %clock; sub.u32 m, m, t;"]
        lines += [f"setp.lt.u32 p, m, {delay}; @p bra EARLY;"]
    lines += [f"AGAIN: add.u32 n, n, 1; setp.gt.u32 p, n, {int(S.config.max_spins)}; @p trap;"]
    for index in range(0, pointers, run):
        if stride:
            loads = [(range(n * pointers + index, n * pointers + index + run), 4 * stride * n) for n in range(words)]
        else:
            loads = [(range(index, results, pointers), 0)]
        for targets, offset in loads:
            kind, registers = vector(targets, 32)
            lines += [f"ld.relaxed.gpu.global.{kind} {registers}, [${results + index}+{offset}];"]
    return "\n".join([*lines, check, "vote.sync.any.pred p, p, -1; @p bra.uni AGAIN; READY: }"])


@constexpr_function
def _check_ptx(pointers, words, sentinel_bits, has_packed_max):
    """The part of `_poll_ptx` that sets p if any of the results is not ready."""
    results, lines = words * pointers, ["mov.b32 m, 0;"]
    if sentinel_bits == 16 and has_packed_max:
        lines += [f"max.u16x2 m, m, ${word};" for word in range(results)]
        lines += ["mov.b32 {low, high}, m; max.u16 low, low, high; setp.eq.u16 p, low, 0xFFFF;"]
    elif sentinel_bits == 16:
        # This subtracts 1 from each half of ~word. Some half's top bit then turns on exactly if a half was all ones.
        lines += [f"sub.u32 t, 0xFFFEFFFE, ${word}; and.b32 t, t, ${word}; or.b32 m, m, t;" for word in range(results)]
        lines += ["and.b32 m, m, 0x80008000; setp.ne.u32 p, m, 0;"]
    elif sentinel_bits == 32:
        lines += [f"max.u32 m, m, ${word};" for word in range(results)]
        lines += ["setp.eq.u32 p, m, 0xFFFFFFFF;"]
    else:  # The xor also clears a matching bit, so a value does not depend on its step, and infinity stays infinite.
        phase = f"${results + pointers}"
        lines += [f"xor.b32 ${word}, ${word}, {phase}; or.b32 m, m, ${word};" for word in range(results)]
        lines += ["and.b32 m, m, 1; setp.ne.u32 p, m, 0;"]
    return "\n".join(lines)
