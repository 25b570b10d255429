"""`fastrnn_bench.run`, the Python equivalent of `bench run`."""

import os
import warnings
from typing import Any

import pandas as pd

from fastrnn_bench.measure.manager.runner import execute
from fastrnn_bench.measure.manager.session import new_run, resumed_run
from fastrnn_bench.measure.planning.config import load_config
from fastrnn_bench.measure.planning.options import parse_options
from fastrnn_bench.measure.planning.plan import SMALL_PRESET_NOTICE
from fastrnn_bench.results.load import load_results


def run(*, config: str | os.PathLike[str] | None = None, resume: bool = False, **options: Any) -> pd.DataFrame:
    """Measures as `bench run` does, and returns the rows as `load_results` would.

    The keywords are that command's options, such as `group="lstm"` or `hidden_size=[256, 512]`, and may name models
    that this process has registered. The run folder is written too, without plots. A bad option raises ValueError. A
    model that fails or is wrong raises nothing, and gets that status in its rows.
    """
    flags, loaded = parse_options(options), None if config is None else load_config(os.fspath(config))
    with resumed_run(flags, loaded) if resume else new_run(flags, loaded, "fastrnn_bench.run") as (plan, folder):
        if plan.uses_small_preset:
            warnings.warn(SMALL_PRESET_NOTICE, stacklevel=2)
        execute(plan, folder)
    return load_results(folder.path)
