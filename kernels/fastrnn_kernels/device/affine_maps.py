"""Affine maps of a unit's K states. A map is a flat tuple of fp64 tiles: the K columns of its gains, then its offsets.

A gain that is the same at every step would be rounded the same way in every map, and such errors add up faster than the
loop's. That is why maps are in fp64.

A gain above MAX_GAIN becomes NaN. The states would then be small differences of large terms, or zero times infinity,
where the loop may well be exact. Whoever predicts a state that is not finite takes the steps in order instead.

A prediction is off by a rounding, so it leaves a fixed point at which the loop stays, and an unstable step then takes
it ever further away. `stable` and `keeps` find such steps.
"""

from __future__ import annotations

from .._compat.triton import jit, tl

MAX_GAIN = tl and tl.constexpr(2.0**16)
ROUNDING = tl and tl.constexpr(2.0**-19)  # of some steps in fp32


@jit
def identity(zero, K: tl.constexpr):
    values = ()
    for n in tl.static_range(K * (K + 1)):
        values += (zero.to(tl.float64) + (1 if n % (K + 1) == 0 and n < K * K else 0),)
    return values


@jit
def column(affine_map, INDEX: tl.constexpr, K: tl.constexpr):
    """Column K is the offsets."""
    values = ()
    for i in tl.static_range(K):
        values += (affine_map[INDEX * K + i],)
    return values


@jit
def apply(affine_map, states):
    K: tl.constexpr = len(states)
    results = ()
    for i in tl.static_range(K):
        total = affine_map[K * K + i]
        for j in tl.static_range(K):
            total += affine_map[j * K + i] * states[j]
        results += (total,)
    return results


@jit
def compose(first, second, K: tl.constexpr):
    gains = ()
    for c in tl.static_range(K):
        for i in tl.static_range(K):
            gain = second[i] * first[c * K]
            for j in tl.static_range(1, K):
                gain += second[j * K + i] * first[c * K + j]
            gains += (gain,)
    return bounded(gains) + apply(second, column(first, K, K))


@jit
def bounded(gains):
    results = ()
    for n in tl.static_range(len(gains)):
        results += (tl.where(tl.abs(gains[n]) <= MAX_GAIN, gains[n], float("nan")),)
    return results


@jit
def stable(gains, K: tl.constexpr):
    """The gains, or NaN where their trace shows an eigenvalue outside the unit circle."""
    trace = gains[0]
    for i in tl.static_range(1, K):
        trace += gains[i * K + i]
    return [tl.where(tl.abs(trace) > K * (1 + ROUNDING), float("nan"), gain) for gain in gains]


@jit
def keeps(affine_map, states):
    """Whether a state stays where it is because its offset cancels the rest. Without an offset, nothing is rounded."""
    K: tl.constexpr = len(states)
    results, found = apply(affine_map, states), False
    for i in tl.static_range(K):
        offset = tl.abs(affine_map[K * K + i])
        found |= (offset > 0) & (tl.abs(results[i] - states[i]) <= ROUNDING * (offset + tl.abs(states[i])))
    return found
