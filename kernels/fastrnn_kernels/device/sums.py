"""The backward loop's sums over time, which become the parameters' gradients.

They have a row for each batch row. An engine that is short of registers may *fold* several rows into one, unless a
parameter itself has a row for each.
"""

from __future__ import annotations

from .._compat.triton import jit, tl
from .tile import load_slots, masked, store_slots


@jit
def load_sums(tensors, is_resumed, tile, SLOTS: tl.constexpr, S: tl.constexpr):
    """They start at zero, unless an earlier launch has begun them."""
    totals = masked(is_resumed, load_slots(tensors, 0, tile, SLOTS, S))
    results = ()
    for n in tl.static_range(len(totals)):
        if S.config.folds_sums and SLOTS.items[n].width > 0 and not S.cell.has_row_params:
            results += (S.engine.add_folded(0.0, totals[n], S),)
        else:
            results += (totals[n],)
    return results


@jit
def add_terms(totals, terms, tile, SLOTS: tl.constexpr, S: tl.constexpr):
    results = ()
    for n in tl.static_range(len(totals)):
        if S.config.folds_sums and SLOTS.items[n].width > 0 and not S.cell.has_row_params:
            results += (S.engine.add_folded(totals[n], tl.where(tile.row_mask, terms[n], tile.zero), S),)
        else:
            results += (totals[n] + terms[n],)
    return results


@jit
def store_sums(tensors, totals, tile, SLOTS: tl.constexpr, S: tl.constexpr):
    results = ()
    for n in tl.static_range(len(totals)):
        if S.config.folds_sums and SLOTS.items[n].width > 0 and not S.cell.has_row_params:
            results += (S.engine.unfold(totals[n], S),)
        else:
            results += (totals[n],)
    store_slots(tensors, 0, results, tile, SLOTS, S)
