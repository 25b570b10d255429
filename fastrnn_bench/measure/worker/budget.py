"""Decides how many iterations to run, from a time budget. A slow model gets fewer iterations."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

Result = TypeVar("Result")

SLOW_S = 0.5  # a model counts as slow if every iteration takes longer than this


@dataclass(frozen=True)
class Budget:
    seconds: float
    min_calls: int
    max_calls: int


# TorchScript needs several calls: it profiles and then optimises the forward graph, and after that the backward graph.
COMPILING = Budget(seconds=0, min_calls=5, max_calls=5)
# These budgets are small, because times differ more between processes than within one. The rounds measure that.
WARMUP = Budget(seconds=0.03, min_calls=1, max_calls=100)
SAMPLING = Budget(seconds=0.1, min_calls=5, max_calls=50)


class Repeated(NamedTuple, Generic[Result]):
    results: list[Result]
    slow: bool


def repeat(call: Callable[[], Result], budget: Budget, count: int | None = None) -> Repeated[Result]:
    """Makes exactly `count` calls if that is given. Otherwise it follows the budget, and stops early for slow calls."""
    results: list[Result] = []
    seconds: list[float] = []

    def needs_another_call() -> bool:
        if count is not None:
            return len(seconds) < count
        within = len(seconds) < budget.max_calls and sum(seconds) < budget.seconds
        return (within or len(seconds) < budget.min_calls) and not _is_slow(seconds)

    while needs_another_call():
        start = time.perf_counter()
        results.append(call())
        seconds.append(time.perf_counter() - start)
    return Repeated(results, _is_slow(seconds))


def _is_slow(seconds: Sequence[float]) -> bool:
    """Compiling makes single calls slow too, so every call has to be slow, and the last two have to agree."""
    return len(seconds) >= 2 and min(seconds) > SLOW_S and max(seconds[-2:]) < 1.25 * min(seconds[-2:])
