"""How row programs and product programs pass numbers to each other, through the L2 cache.

Each row program has a *mailbox*, with a place for each product's operand and for its partial results. A word there has
64 bits: an fp32 number, which arrives exact, and the *tag* of the step that wrote it. Tags count from 1, and the host
zeroes the mailboxes. A reader polls its words until they have its step's tag. That takes no counter and no fence,
because a word is stored and loaded whole, by relaxed atomics.

One buffer is enough. A row sends a product's next operand only after all its threads have received the last result, and
nobody can overwrite that result, or still need the last operand, before then.

Waiting spins, so all programs must be resident at once, and the launch is cooperative.
"""

from __future__ import annotations

import math

from ..._compat.triton import INTERPRETED, constexpr_function, jit, tl

WARPS = 8  # of every program in a launch that exchanges
MAX_SPINS = 1 << 25  # a wait traps after this many polls, which take about ten seconds

_INTERPRETED = tl and tl.constexpr(INTERPRETED)


@jit
def receive(pointers, tag, SPLITS: tl.constexpr, STRIDE: tl.constexpr):
    """A product's result: the sum of SPLITS partial results, which lie STRIDE words apart.

    The pointers must cover whole rows, so that no product program is left behind.
    """
    terms = poll(pointers, tag, 1, SPLITS, STRIDE)
    total = terms[0]
    for split in tl.static_range(1, SPLITS):
        total += terms[split]
    tl.debug_barrier()  # no thread sends again while another still polls
    return total


@jit
def post(pointers, values, mask, tag):
    """Stores fp32 values with their tag."""
    bits, zeros = values.to(tl.int32, bitcast=True), tl.zeros(pointers.shape, tl.int32)
    if _INTERPRETED:
        tl.atomic_xchg(pointers, bits.to(tl.uint32).to(tl.int64) | (zeros + tag).to(tl.int64) << 32, zeros + mask != 0)
    else:
        PTX: tl.constexpr = (
            "{ .reg .pred p; .reg .b64 word; setp.ne.u32 p, $4, 0; mov.b64 word, {$2, $3};\n"
            "@p st.relaxed.gpu.global.b64 [$1], word; }"
        )
        operands = [pointers, bits, zeros + tag, zeros + mask]
        tl.inline_asm_elementwise(PTX, "=r,l,r,r,r", operands, tl.int32, False, 1)


@jit
def post_zeros(rows, COUNT: tl.constexpr, PADDED: tl.constexpr, tag):
    """Stores COUNT zeros at each pointer, to fill an operand's last tile. PADDED is a power of two that covers them."""
    pointers = tl.expand_dims(rows, -1) + tl.minimum(tl.arange(0, PADDED), COUNT - 1)
    post(pointers, tl.zeros(pointers.shape, tl.float32), True, tag)


@jit
def poll(pointers, tag, RUN: tl.constexpr, RUNS: tl.constexpr, STRIDE: tl.constexpr):
    """Waits for RUNS runs of RUN words at each pointer, STRIDE words apart, and returns a tensor for each word.

    Each thread has all its loads in flight together. To wait for one of them first would spare the L2 cache, but adds
    0.3 µs to each product.
    """
    if _INTERPRETED:
        return [_poll_interpreted(pointers + n // RUN * STRIDE + n % RUN, tag) for n in range(RUN * RUNS)]
    else:
        COUNT: tl.constexpr = _per_thread(pointers.shape)
        PTX: tl.constexpr = _poll_ptx(COUNT, RUN, RUNS, STRIDE)
        operands = [pointers, tl.zeros(pointers.shape, tl.int32) + tag]
        CONSTRAINTS: tl.constexpr = _poll_constraints(COUNT, RUN * RUNS)
        return tl.inline_asm_elementwise(PTX, CONSTRAINTS, operands, _floats(RUN * RUNS), False, COUNT)


@jit
def _poll_interpreted(pointers, tag):
    words = tl.load(pointers)
    while tl.max((words >> 32 != tag).to(tl.int32)):
        words = tl.atomic_add(pointers, 0)
    return words.to(tl.int32).to(tl.float32, bitcast=True)


@constexpr_function
def _per_thread(shape):
    """Whatever the layout, each thread holds a multiple of this many elements."""
    return max(1, math.prod(map(int, shape)) // (32 * WARPS))


@constexpr_function
def _floats(count):
    return (tl.float32,) * count


@constexpr_function
def _poll_constraints(pointers, words):
    return ",".join(["=&r"] * words * pointers + ["l"] * pointers + ["r"] * pointers)


@constexpr_function
def _poll_ptx(pointers, run, runs, stride):
    """The operands are the results, the pointers and the tags. The results are word 0 of every pointer, and so on."""
    results, loads = run * runs * pointers, []
    access = "v2.b64 {a, b}" if run == 2 else "b64 a"
    for n in range(runs):
        for index in range(pointers):
            lines = [f"ld.relaxed.gpu.global.{access}, [${results + index}+{8 * n * stride}];"]
            for word in range(run):
                lines += [f"mov.b64 {{${(n * run + word) * pointers + index}, tag}}, {'ab'[word]};"]
                lines += [f"setp.ne.or.u32 p, tag, ${results + pointers}, p;"]
            loads.append(" ".join(lines))
    start = "{ .reg .pred p; .reg .b32 spins, tag; .reg .b64 a, b; mov.b32 spins, 0;"
    count = f"AGAIN: add.u32 spins, spins, 1; setp.gt.u32 p, spins, {MAX_SPINS}; @p trap;"
    return "\n".join([start, count, *loads, "@p bra AGAIN; }"])
