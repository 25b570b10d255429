"""A row's throughput. It follows from the other columns, so it is computed whenever a run is written or loaded."""

import math
from functools import lru_cache
from typing import NamedTuple

from fastrnn_bench.results.schema import SIZES

THROUGHPUT = ("tokens_per_s", "us_per_step", "tflops")
DERIVED_FROM = (
    *("status", "median_ms", "rel_error"),
    *("group", "baseline", "phase", "variant", "bidirectional", *SIZES),
)

# `varlen` is absent, because a row does not record its lengths. So is a user's own cell, whose products are unknown.
_GATES = {"lstm": 4, "layernorm": 4, "gru": 3, "rnn": 1, "indrnn": 1}


class _Work(NamedTuple):
    tokens: int
    steps: int
    flops: int | None


def throughput(status: str, median_ms: float | None, rel_error: float | None, *setting: object) -> list[float | None]:
    """The values of THROUGHPUT, from those of DERIVED_FROM."""
    work = _work(*setting)
    if work is None or status != "ok" or median_ms is None or not 0 < median_ms < math.inf:
        return [None] * len(THROUGHPUT)
    seconds = median_ms / 1e3
    is_unchecked = rel_error is None or math.isnan(rel_error)  # then it may compute something else
    flops = None if is_unchecked else work.flops
    return [work.tokens / seconds, 1e6 * seconds / work.steps, flops / seconds / 1e12 if flops else None]


@lru_cache(maxsize=2**14)
def _work(
    group: str, baseline: str, phase: str, variant: str, bidirectional: bool, T: int, B: int, I: int, H: int, L: int
) -> _Work | None:
    """The FLOPs are those of the weights' matrix products. The backward pass has two products for each forward one."""
    if group == "cnn" or not T:
        return None
    if group not in _GATES:
        return _Work(T * B, T, None)
    settings = dict(setting.partition("=")[::2] for setting in variant.split())
    gates = 3 if baseline.startswith("gru_") else _GATES[group]
    projection = int(size) if (size := settings.get("proj_size", "")).isdecimal() else 0
    directions, output = 1 + bidirectional, projection or H

    first_input = gates * H * I
    recurrent = 0 if group == "indrnn" else gates * H * output + projection * H
    forward = first_input + (L - 1) * gates * H * directions * output + L * recurrent
    backward = 2 * forward - first_input * (settings.get("input_grad") == "false")
    weights = {"inference": forward, "forward": forward, "backward": backward}.get(phase, forward + backward)
    return _Work(T * B, T, 2 * T * B * directions * weights)
