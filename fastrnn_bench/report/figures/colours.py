"""One colour for each kind of model."""

import itertools
import re
from collections.abc import Iterable

from matplotlib import colormaps
from matplotlib.typing import ColorType

# These keep their colours from run to run: ours stands out, torch.nn's are grey and TorchScript's are cool.
_FIXED = {
    "triton": "#d9480f",
    "cudnn": "#343a40",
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
# The part of a built-in model's name that names its workload. The rest names the implementation.
_WORKLOAD = re.compile(r"^(vl|gru|rnn_tanh|rnn_relu|indrnn|resnet\d+)_|_(layernorm(_output|_gates)?|dropout|zoneout)$")


def assign_colours(models: Iterable[str]) -> dict[str, ColorType]:
    spare = colormaps["tab20b"]
    shades = itertools.cycle(spare(4 * hue + shade) for shade in (2, 0, 3, 1) for hue in (4, 2, 1, 3, 0))
    names = set(models)
    return {model: _FIXED.get(_implementation(model, names)) or next(shades) for model in sorted(names)}


def _implementation(model: str, models: set[str]) -> str:
    """The models of a registered cell are known by their baseline, and are named as in `peephole_py`."""
    cell, _, implementation = model.rpartition("_")
    return implementation if f"{cell}_compile" in models else _WORKLOAD.sub("", model)
