"""The columns of the frame that `benchmark_model` returns."""

from typing import Any

import pandas as pd

from fastrnn_bench.results.schema import SIZES

TOTAL = "total"
PHASE_PREFIXES = {"training": "", "inference": "inference_"}
PHASE_COLUMNS: dict[str, Any] = {
    **dict.fromkeys(["calls", *SIZES], "Int64"),
    **dict.fromkeys(["bidirectional", "packed"], "boolean"),
    **dict.fromkeys(["precision", "backend", "reason", "status"], str),
    **dict.fromkeys(["before_ms", "after_ms", "speedup", "share", "before_peak_mem_mb", "after_peak_mem_mb"], float),
    **dict.fromkeys(["rel_error", "before_error", "tolerance"], float),
}


def of_phase(frame: pd.DataFrame, phase: str) -> pd.DataFrame:
    """The columns of one phase, without their prefix."""
    names = {PHASE_PREFIXES[phase] + column: column for column in PHASE_COLUMNS}
    return frame[["layer", "module", *names]].rename(columns=names)
