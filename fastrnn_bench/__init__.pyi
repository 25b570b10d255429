from .measure.api import run as run
from .measure.own_model.api import benchmark_model as benchmark_model
from .models.definition import ModelDef as ModelDef
from .models.own.register import register_cell as register_cell
from .models.own.register import register_model as register_model
from .models.own.register import register_scan as register_scan
from .models.problem import Problem as Problem
from .registration import register as register
from .report.plots import plot as plot
from .results.compare import compare as compare
from .results.load import load_results as load_results
from .results.load import load_samples as load_samples

__version__: str
