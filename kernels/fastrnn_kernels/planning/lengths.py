"""Similar lengths share their plans, so that a new T is seldom planned."""

from ..sizes import coarse


def planned_steps(T: int) -> int:
    """The length that a call of T steps is planned for."""
    return T if T <= 32 else coarse(T)
