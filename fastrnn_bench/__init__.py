"""Which RNN implementation is fastest here, is it right, and did it get slower?

The Python interface is the names in `__all__` and those of `fastrnn_bench.factory`. Every other submodule is private.
The names are imported on first use, so that reading results never imports torch, and `bench --help` imports neither
torch nor pandas.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fastrnn_bench.measure.api import run
    from fastrnn_bench.measure.own_model.api import benchmark_model
    from fastrnn_bench.models.cell_group import register_cell
    from fastrnn_bench.models.definition import ModelDef
    from fastrnn_bench.models.problem import Problem
    from fastrnn_bench.models.registry import register
    from fastrnn_bench.report.plots import plot
    from fastrnn_bench.results.compare import compare
    from fastrnn_bench.results.load import load_results, load_samples

__version__ = "0.1.0"
__all__ = [
    "ModelDef",
    "Problem",
    "benchmark_model",
    "compare",
    "load_results",
    "load_samples",
    "plot",
    "register",
    "register_cell",
    "run",
]

_MODULES = {
    "ModelDef": "models.definition",
    "Problem": "models.problem",
    "benchmark_model": "measure.own_model.api",
    "compare": "results.compare",
    "load_results": "results.load",
    "load_samples": "results.load",
    "plot": "report.plots",
    "register": "models.registry",
    "register_cell": "models.cell_group",
    "run": "measure.api",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
