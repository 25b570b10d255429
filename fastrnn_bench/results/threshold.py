"""The threshold: the smallest relative change that counts."""

import math

from fastrnn_bench.errors import InputError


def parse_threshold(text: str) -> float:
    """The threshold as a fraction. A bare number below 1 is a fraction already, and any other is a percentage."""
    try:
        number = float(text.strip().removesuffix("%"))
    except ValueError:
        number = math.nan
    if not 0 <= number < math.inf:
        raise InputError(f"{text!r} is neither a percentage such as 5% nor a fraction such as 0.05")
    return number / 100 if "%" in text or number >= 1 else number
