"""What follows from a module's settings: its parameters' names and shapes, and its layers' configuration."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import _compat
from ..arguments import LayerConfig, Weights
from .steps import CELLS


def settings_of(module: Any) -> tuple[Any, ...]:
    """The arguments of its `Setup`. They are read at every call, since a user may assign to any of them."""
    sizes = module.num_layers, module.input_size, module.hidden_size, module.proj_size
    form = module._cell(), 2 if module.bidirectional else 1, module.bias, module._gains, module.cell_norm
    zoneout, dropout = float(module.zoneout), float(module.dropout)
    # Only what the program depends on, so that annealing zoneout makes no new one.
    regularisation = (0.0, zoneout > 0, dropout) if module.training else (zoneout, False, 0.0)
    return sizes + form + regularisation + (float(module.eps), module.return_state_sequence)


def setup_of(module: nn.Module) -> "Setup":
    return (Setup if torch.compiler.is_dynamo_compiling() else cached_setup)(*settings_of(module))


class Setup:
    def __init__(
        self,
        layers: int,
        input_size: int,
        H: int,
        proj_size: int,
        cell: str,
        directions: int,
        bias: bool,
        gains: tuple[str, ...],
        cell_norm: str | None,
        zoneout: float,
        has_mask: bool,
        dropout: float,
        eps: float,
        outputs_every_state: bool,
    ) -> None:
        self.layers, self.input_size, self.H, self.proj_size = layers, input_size, H, proj_size
        self.dropout = dropout if layers > 1 else 0.0
        self.is_split = outputs_every_state or self.dropout > 0
        self.config = LayerConfig(cell, directions, cell_norm == "carried", eps, zoneout, has_mask, outputs_every_state)

        # Which of the `Weights` each direction has. They are in the order of the states: layer * directions + direction
        kinds = ["weight_ih", "weight_hh"] + ["bias_ih", "bias_hh"] * bias + ["weight_hr"] * (proj_size > 0)
        self.kinds = (*kinds, *gains, *([] if cell_norm is None else ["gain_c"] + ["bias_c"] * bias))
        self.suffixes = [f"_l{n}{end}" for n in range(layers) for end in ("", "_reverse")[:directions]]
        self.names = [kind + suffix for suffix in self.suffixes for kind in self.kinds]

        rows, width = CELLS[cell].gates * H, proj_size or H
        self.state_widths = (width, H)[: CELLS[cell].states]
        self.shapes: list[tuple[int, ...]] = []
        shapes = {"weight_hh": (H,) if CELLS[cell].diagonal else (rows, width), "weight_hr": (proj_size, H)}
        shapes["gain_c"] = shapes["bias_c"] = (H,)
        for index in range(len(self.suffixes)):
            shapes["weight_ih"] = rows, input_size if index < directions else directions * width
            self.shapes += [shapes.get(kind, (rows,)) for kind in self.kinds]

    def weights_of(self, module: nn.Module) -> list[Tensor]:
        """One for each of the names. They are looked up at every call, so that none is stale after it was replaced."""
        table = _compat.modules.own_parameters(module)
        weights: list[Tensor] = []
        for name in self.names:
            weight = table.get(name)
            if weight is None:
                weight = getattr(module, name)
                if weight is None and name.startswith("bias"):  # directions that share a launch must look alike
                    weight = weights[0].new_zeros(self.shapes[len(weights)])
            weights.append(weight)
        return weights

    def check(self, weights: Sequence[Tensor], device: torch.device) -> None:
        """The kernels and cuBLAS take bare pointers, so nothing further down would notice a stray parameter."""
        dtype = weights[0].dtype
        for name, weight, shape in zip(self.names, weights, self.shapes, strict=True):
            if weight is None or weight.dtype is not dtype or weight.shape != shape or weight.device != device:
                found = weight if weight is None else f"{weight.dtype} {list(weight.shape)} on {weight.device}"
                raise RuntimeError(f"{name} is {found}, but should be {dtype} {list(shape)} on {device}")

    def by_direction(self, weights: Sequence[Tensor]) -> list[Weights]:
        starts = range(0, len(weights), len(self.kinds))
        return [Weights(**{kind: weights[start + n] for n, kind in enumerate(self.kinds)}) for start in starts]


cached_setup = functools.lru_cache(maxsize=1024)(Setup)
