"""Similar lengths share their plans, so that a new T is seldom planned."""

from ..sizes import round_up


def planned_steps(T: int) -> int:
    """The length that a call of T steps is planned for. It is at most an eighth more."""
    return T if T <= 32 else round_up(T, 1 << (T.bit_length() - 4))
