"""The one way in which the front end says that a cell cannot be fused."""

from collections.abc import Callable, Hashable
from typing import Any


class Refusal(Exception):
    """The cell has to run as its loop. `line` is the place in the user's source, if that is known."""

    def __init__(self, reason: str, line: str = "") -> None:
        super().__init__(reason)
        self.reason, self.line = reason, line

    def __str__(self) -> str:
        return f"{self.reason}, at {self.line}" if self.line else self.reason


def remembered(table: dict[Any, Any], key: Hashable, make: Callable[..., Any], *args: Any) -> Any:
    """`make(*args)`, which runs once for each key. If it raises a `Refusal`, so does each later call."""
    if key not in table:
        try:
            table[key] = make(*args)
        except Refusal as refusal:  # whose traceback would hold the call's tensors
            table[key] = Refusal(refusal.reason, refusal.line)
    if isinstance(found := table[key], Refusal):
        raise Refusal(found.reason, found.line)
    return found


def summary(error: Exception) -> str:
    return ": ".join([type(error).__name__, *str(error).strip().splitlines()[:1]])


class Refusals(Refusal):
    """Several causes, of which each stands once."""

    def __init__(self, refusals: list[Refusal]) -> None:
        *others, last = {str(refusal): refusal for refusal in refusals}.values()
        super().__init__("; ".join([*map(str, others), last.reason]), last.line)
