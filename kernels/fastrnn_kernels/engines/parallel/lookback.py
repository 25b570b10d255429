"""How a block learns its first states from the earlier blocks of its strip, in the same launch.

Each block *posts* its map, and later its last states, on a board in global memory. The chunks form *windows* of as many
as a block has lanes. A block composes the maps before its own in its window, and applies them to the last states of the
window before. What is composed with what never depends on timing, so results are deterministic.

board  [HEADER + blocks * (K * (K + 1) + K) * BH] int64, filled with EMPTY. Word 0 counts the tickets.

A word holds the bits of an fp64, which are never EMPTY. So each carries its own ready flag, and needs no memory fence.

Programs take the blocks by ticket, in the order of time, and wait only for blocks with earlier tickets. The earliest
unfinished block is therefore always running, however few programs are resident.
"""

from __future__ import annotations

from ..._compat.triton import INTERPRETED, jit, tl
from ...device import affine_maps
from ...device.tile import masked, selected

EMPTY = -1
HEADER = 32  # words, so that the tickets have a cache line of their own

_EMPTY, _HEADER, _INTERPRETED = (tl and tl.constexpr(each) for each in (EMPTY, HEADER, INTERPRETED))


@jit
def take_ticket(board):
    return (tl.atomic_add(board, 1, sem="relaxed", scope="gpu") - _EMPTY).to(tl.int32)


@jit
def post_map(board, block, prefixes, S: tl.constexpr):
    _post(_entry(board, block, block.chunk, S), prefixes, block, S)


@jit
def post_states(board, block, states, S: tl.constexpr):
    K: tl.constexpr = len(states)
    _post(_entry(board, block, block.chunk, S) + K * (K + 1) * S.shape.BH, states, block, S)


@jit
def predict_states(board, block, first_states, S: tl.constexpr):
    """The states [1, BH] that enter the block. `first_states` are those that enter the whole pass."""
    K: tl.constexpr = len(first_states)
    place = block.chunk % S.shape.BB
    # Lane 0 takes the states that enter the window, as the offsets of a map. The next lanes take the maps.
    chunks = block.chunk - place - 1 + block.lanes
    is_needed, is_state = (block.lanes <= place) & (chunks >= 0), block.lanes == 0
    entries, pointers, masks = _entry(board, block, chunks, S), (), ()
    for n in tl.static_range(K * K):
        pointers += (entries + n * S.shape.BH,)
        masks += (is_needed & (block.lanes > 0),)
    for n in tl.static_range(K * K, K * (K + 1)):
        pointers += (entries + tl.where(is_state, n + K, n) * S.shape.BH,)
        masks += (is_needed,)
    posted, otherwise, window = _await(pointers, masks, S), affine_maps.identity(block.zero, K), ()
    for n in tl.static_range(K * (K + 1)):
        value = tl.where(masks[n], posted[n], otherwise[n])
        if n >= K * K:
            value = tl.where(chunks < 0, first_states[n - K * K].to(tl.float64), value)
        window += (value,)
    states = affine_maps.column(tl.associative_scan(window, 0, S.cell.compose), K, K)
    return [tl.sum(state, 0)[None, :] for state in masked(block.lanes == S.shape.BB - 1, states)]


@jit
def await_states(board, block, first_states, S: tl.constexpr):
    """Likewise in every lane, as the block before has posted them."""
    K: tl.constexpr = len(first_states)
    chunks = block.chunk - 1 + 0 * block.lanes
    entries, pointers, masks = _entry(board, block, chunks, S), (), ()
    for n in tl.static_range(K * (K + 1), K * (K + 2)):
        pointers += (entries + n * S.shape.BH,)
        masks += (chunks >= 0,)
    return selected(chunks >= 0, [state.to(tl.float32) for state in _await(pointers, masks, S)], first_states)


@jit
def _entry(board, block, chunks, S: tl.constexpr):
    """[BB, BH] pointers to the first value that the strip's block of each chunk posts."""
    K: tl.constexpr = len(S.cell.states.items)
    blocks = (chunks + 0 * block.lanes).to(tl.int64) * block.strips + block.strip
    return board + _HEADER + blocks * (K * (K + 2) * S.shape.BH) + block.columns


@jit
def _post(entries, values, block, S: tl.constexpr):
    """Posts what the last lane has."""
    PTX: tl.constexpr = "@$3 st.relaxed.gpu.global.b64 [$1], $2; mov.b32 $0, 0;"
    is_last = block.lanes == S.shape.BB - 1
    for n in tl.static_range(len(values)):
        bits = values[n].to(tl.float64).to(tl.int64, bitcast=True)
        pointers, words = entries + n * S.shape.BH, tl.where(bits == _EMPTY, _EMPTY - 1, bits)  # both are NaN
        if _INTERPRETED:
            tl.store(pointers, words, is_last)
        else:
            tl.inline_asm_elementwise(PTX, "=r,l,l,b", [pointers, words, is_last], tl.int32, is_pure=False, pack=1)


@jit
def _await(pointers, masks, S: tl.constexpr):
    words, is_missing = _poll(pointers, masks)
    spins = 0
    while is_missing:
        words, is_missing = _poll(pointers, masks)
        spins += 1
        if spins == S.config.max_spins:
            tl.inline_asm_elementwise("trap;", "=r", [], tl.int32, is_pure=False, pack=1)
    return [word.to(tl.float64, bitcast=True) for word in words]


@jit
def _poll(pointers, masks):
    words, empty = (), 0
    for n in tl.static_range(len(pointers)):
        word = tl.load(pointers[n], masks[n], 0, volatile=True)
        words += (word,)
        empty += (word == _EMPTY).to(tl.int32)
    return words, tl.sum(tl.sum(empty, 0), 0) > 0
