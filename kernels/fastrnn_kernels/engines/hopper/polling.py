"""Waiting without a counter: each thread reads the very words that it needs until they are fresh. For Gluon only.

That is one trip to the L2 cache, where a counter takes three. There are two ways to tell that a word is fresh:

- Marks. The host fills the buffer with ones, a NaN that `unmarked` keeps out of the data. Each word is written once.
- Tags. The lowest bit of an fp32 word says which turn wrote it. Two buffers take turns, so the bit flips every
  second turn. It starts at 1, and the host zeroes the buffers.

Every word vouches for itself, so no fence is needed. A wait traps after `S.patience` polls.
"""

from __future__ import annotations

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def unmarked(x):
    bits = x.to(gl.int16 if x.dtype.primitive_bitwidth == 16 else gl.int32, bitcast=True)
    return gl.where(bits == -1, -2, bits).to(bits.dtype).to(x.dtype, bitcast=True)  # another NaN


@gluon.jit
def tagged(x, turn):
    return (x.to(gl.int32, bitcast=True) & -2 | _tag(turn)).to(gl.float32, bitcast=True)


@gluon.jit
def await_marked(pointers, S: gl.constexpr):
    """[R, C] pointers to 16 bytes each -> the elements there, row by row, once all are written."""
    dtype: gl.constexpr = pointers.dtype.element_ty
    a, b, c, d = _poll(pointers, 0, 4, 0, dtype.primitive_bitwidth, S)
    words = gl.reshape(gl.join(gl.join(a, c), gl.join(b, d)), (a.shape[0], 4 * a.shape[1]))
    if dtype.primitive_bitwidth == 16:
        halves = gl.join(words.to(gl.int16), (words >> 16).to(gl.int16))
        return gl.reshape(halves, (words.shape[0], 2 * words.shape[1])).to(dtype, bitcast=True)
    else:
        return words.to(dtype, bitcast=True)


@gluon.jit
def await_tagged_pairs(pointers, turn, S: gl.constexpr):
    """[R, C] pointers to 8 bytes each -> two [R, C] fp32, once all are of this turn."""
    a, b = _poll(pointers, _tag(turn), 2, 0, 0, S)
    return a.to(gl.float32, bitcast=True), b.to(gl.float32, bitcast=True)


@gluon.jit
def await_tagged_sum(pointers, TERMS: gl.constexpr, STRIDE: gl.constexpr, turn, S: gl.constexpr):
    """For each pointer, the sum of TERMS fp32 words that lie STRIDE apart, once all are of this turn."""
    terms = [word.to(gl.float32, bitcast=True) for word in _poll(pointers, _tag(turn), TERMS, STRIDE, 0, S)]
    for _ in gl.static_range(TERMS - 1):  # in pairs, so that few additions wait for each other
        pair = [terms[0] + terms[1]]
        terms = terms[2:] + pair
    return terms[0]


@gluon.jit
def _tag(turn):
    return (turn >> 1) + 1 & 1


@gluon.jit
def _poll(pointers, tag, WORDS: gl.constexpr, STRIDE: gl.constexpr, MARK_BITS: gl.constexpr, S: gl.constexpr):
    """WORDS words from each pointer: STRIDE apart, or side by side if that is 0. Tagged, if MARK_BITS is 0.

    It is one loop over all of a thread's pointers, so that their loads are in flight together.
    """
    COUNT: gl.constexpr = _per_thread(pointers.type)
    PTX: gl.constexpr = _poll_ptx(COUNT, WORDS, STRIDE, MARK_BITS, S.patience)
    tags = gl.full(pointers.shape, 0, gl.int32, pointers.type.layout) + tag
    return gl.inline_asm_elementwise(PTX, _constraints(COUNT, WORDS), [pointers, tags], _ints(WORDS), False, COUNT)


@gluon.constexpr_function
def _per_thread(tensor_type):
    layout, count = tensor_type.layout, 1
    for size, threads, warps in zip(tensor_type.shape, layout.threads_per_warp, layout.warps_per_cta, strict=True):
        count *= max(1, int(size) // (threads * warps))
    return count


@gluon.constexpr_function
def _ints(words):
    return (gl.int32,) * words


@gluon.constexpr_function
def _constraints(pointers, words):
    return ",".join(["=&r"] * words * pointers + ["l"] * pointers + ["r"] * pointers)


@gluon.constexpr_function
def _poll_ptx(pointers, words, stride, mark_bits, patience):
    """The operands are word 0 of every pointer, then word 1, and so on; then the pointers; then the tags."""
    results = words * pointers
    lines = ["{ .reg .pred p; .reg .b32 m, n; .reg .b16 low, high; mov.b32 n, 0;"]
    lines += [f"AGAIN: mov.b32 m, 0; add.u32 n, n, 1; setp.gt.u32 p, n, {patience}; @p trap;"]
    for index in range(pointers):
        targets, address = [f"${word * pointers + index}" for word in range(words)], f"${results + index}"
        if stride:
            lines += [f"ld.relaxed.gpu.global.b32 {to}, [{address}+{4 * stride * n}];" for n, to in enumerate(targets)]
        else:
            lines += [f"ld.relaxed.gpu.global.v{words}.b32 {{{', '.join(targets)}}}, [{address}];"]
    if mark_bits == 16:
        lines += [f"max.u16x2 m, m, ${word};" for word in range(results)]
        lines += ["mov.b32 {low, high}, m; max.u16 low, low, high; setp.eq.u16 p, low, 0xFFFF;"]
    elif mark_bits == 32:
        lines += [f"max.u32 m, m, ${word};" for word in range(results)]
        lines += ["setp.eq.u32 p, m, 0xFFFFFFFF;"]
    else:  # This also clears a right tag, so a value does not depend on its turn, and an infinity is not a NaN.
        tag = f"${results + pointers}"
        lines += [f"xor.b32 ${word}, ${word}, {tag}; or.b32 m, m, ${word};" for word in range(results)]
        lines += ["and.b32 m, m, 1; setp.ne.u32 p, m, 0;"]
    return "\n".join([*lines, "@p bra AGAIN; }"])
