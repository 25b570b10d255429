"""The threshold: the smallest relative change that counts."""

import math
from typing import Any

from fastrnn_bench.errors import InputError

MEMORY_SLACK_MB = 1.0  # a smaller change of memory is the allocator's rounding, whatever the threshold


def parse_threshold(text: str) -> float:
    """The threshold as a fraction. A bare number below 1 is a fraction already, and any other is a percentage."""
    try:
        number = float(text.strip().removesuffix("%"))
    except ValueError:
        number = math.nan
    if not 0 <= number < math.inf:
        raise InputError(f"{text!r} is neither a percentage such as 5% nor a fraction such as 0.05")
    return number / 100 if "%" in text or number >= 1 else number


def memory_changes(old_mb: Any, new_mb: Any, threshold: Any) -> tuple[Any, Any]:
    """For arrays or columns of peaks, where the new one counts as more, and where as less."""
    clear = abs(new_mb - old_mb) > MEMORY_SLACK_MB
    return clear & (new_mb > old_mb * (1 + threshold)), clear & (old_mb > new_mb * (1 + threshold))
