"""One colour for each kind of model."""

import itertools

import pandas as pd
from matplotlib import colormaps
from matplotlib.typing import ColorType

from fastrnn_bench.report.labels import implementation

# These keep their colours from run to run: ours stands out, torch.nn's are grey and TorchScript's are cool.
_FIXED = {
    "triton": "#d9480f",
    "cudnn": "#343a40",
    "cudnn_best": "#6b705c",
    "aten": "#949ca4",
    "py": "#e6b422",
    "compile": "#2f9e44",
    "jit": "#1864ab",
    "jit_premul": "#4dabf7",
    "jit_premul_bias": "#0c9aa0",
    "jit_multilayer": "#7048b8",
    "jit_simple": "#c29be0",
    "jit_layernorm_decom": "#4dabf7",
    "resnet18": "#343a40",
    "resnet50": "#343a40",
}


def assign_colours(rows: pd.DataFrame) -> dict[str, ColorType]:
    """By model."""
    spare = colormaps["tab20b"]
    shades = itertools.cycle(spare(4 * hue + shade) for shade in (2, 0, 3, 1) for hue in (4, 2, 1, 3, 0))
    groups = dict(zip(rows["model"], rows["group"], strict=True))
    return {model: _FIXED.get(implementation(model, groups[model])) or next(shades) for model in sorted(groups)}
