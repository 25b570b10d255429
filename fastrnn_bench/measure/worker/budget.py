"""How often to repeat something: by a time budget, with least counts that give way for slow models."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

Result = TypeVar("Result")

SLOW_S = 0.5


@dataclass(frozen=True)
class Budget:
    seconds: float
    least: int
    most: int


# TorchScript profiles, and then optimises, first the forward graph and then the backward one.
SETTLING = Budget(seconds=0, least=5, most=5)
# Small, because more iterations in one process say little: processes differ more, and rounds measure that.
WARMUP = Budget(seconds=0.03, least=1, most=100)
SAMPLING = Budget(seconds=0.1, least=5, most=50)


class Repeated(NamedTuple, Generic[Result]):
    results: list[Result]
    slow: bool


def repeat(call: Callable[[], Result], budget: Budget, count: int | None = None) -> Repeated[Result]:
    """Calls `count` times, or else as the budget says, but no further once the calls have proved slow."""
    results: list[Result] = []
    seconds: list[float] = []

    def wanted() -> bool:
        if count is not None:
            return len(seconds) < count
        within = len(seconds) < budget.most and sum(seconds) < budget.seconds
        return (within or len(seconds) < budget.least) and not _is_slow(seconds)

    while wanted():
        start = time.perf_counter()
        results.append(call())
        seconds.append(time.perf_counter() - start)
    return Repeated(results, _is_slow(seconds))


def _is_slow(seconds: Sequence[float]) -> bool:
    """Compiling makes single calls slow, so it takes slow calls only, of which the last two agree."""
    return len(seconds) >= 2 and min(seconds) > SLOW_S and max(seconds[-2:]) < 1.25 * min(seconds[-2:])
