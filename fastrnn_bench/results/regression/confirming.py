"""Decides what --confirm measures: first the last good commit, and then repeats of whatever that left undecided."""

from collections.abc import Callable

import numpy as np

from fastrnn_bench.results.regression.noise import Floats
from fastrnn_bench.results.regression.verdicts import SUSPECT, Evidence, Expected, Measured, confirmed_verdicts
from fastrnn_bench.results.schema import UNDECIDED, WORSE

REPEATS = 2

# Each takes a mask of the night's rows, and returns an entry for each row that the mask selects.
Compare = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]  # the decisions on time and on memory
Repeat = Callable[[np.ndarray], tuple[Floats, Floats]]  # the time and the memory


def gather_evidence(
    first: np.ndarray, measured: Measured, expected: Expected, compare: Compare, repeat: Repeat
) -> Evidence:
    """`first` holds the verdicts from the history alone."""
    evidence = Evidence(*np.full((2, len(first)), np.nan), *np.full((2, len(first)), UNDECIDED, object))
    doubtful = np.isin(first, SUSPECT) | (np.isin(first, ["same", "faster"]) & expected.borderline)
    if doubtful.any():
        evidence.time_decision[doubtful], evidence.memory_decision[doubtful] = compare(doubtful)

    settled = (evidence.time_decision == WORSE) | (evidence.memory_decision == WORSE)
    for _ in range(REPEATS):
        left = np.isin(confirmed_verdicts(first, measured, expected, evidence), SUSPECT) & ~settled
        if not left.any():
            break
        for best, values in zip((evidence.repeat_ms, evidence.repeat_mb), repeat(left), strict=True):
            best[left] = np.fmin(best[left], values)
    return evidence
