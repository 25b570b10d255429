"""The two quantities that the gate judges, and where a timeline's rows hold each."""

from collections.abc import Callable
from typing import NamedTuple

import pandas as pd

from fastrnn_bench.report import wording


class Quantity(NamedTuple):
    unit: str
    value: str  # this and the next three name columns
    level: str
    limit: str
    verdict: str
    detail: Callable[[pd.Series], str]


TIME = Quantity("ms", "time_ms", "level_ms", "limit_ms", "time_verdict", wording.time_detail)
MEMORY = Quantity("MiB", "memory_mb", "level_mb", "limit_mb", "memory_verdict", wording.memory_detail)
