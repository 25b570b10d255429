"""Compiles a built-in cell for the kernels, and says which of a layer's weights the compiled cell takes."""

import functools
from typing import Any, NamedTuple

import torch

from ..arguments import LayerConfig, Weights
from ..compiler import ir, symbolic
from ..compiler.backend import Cell, Signature, compile_cell
from ..compiler.symbolic import Matrix, Row
from .steps import CELLS, step


class LayerCell(NamedTuple):
    """The cell's inputs are wx without its bias, and then the zoneout mask. Its outputs are h, and then c."""

    step: ir.Step
    cell: Cell
    params: tuple[str, ...]  # names of `Weights`. A bias that the module lacks counts as zeros
    matrices: tuple[str, ...]


@functools.cache
def layer_cell(config: LayerConfig, H: int, proj_size: int, kinds: tuple[str, ...], dtype: torch.dtype) -> LayerCell:
    builtin, h_width = CELLS[config.cell], proj_size or H
    gates, units = ir.Param(H, builtin.gates), ir.Param(H)
    params, matrices = {"bias_ih": gates, "bias_hh": gates}, {}
    if builtin.diagonal:
        params["weight_hh"] = units
    else:
        matrices["weight_hh"] = ir.Weight(h_width, H, builtin.gates)
    if proj_size:
        matrices["weight_hr"] = ir.Weight(H, proj_size, 1)
    if "gain_hh" in kinds:
        params["gain_hh"] = gates
    if "gain_c" in kinds:
        params |= {"gain_c": units, "bias_c": units}
    inputs = [ir.Input(H, builtin.gates)] + [ir.Input(h_width, is_bool=True)] * config.has_zoneout_mask

    def traced() -> Any:
        found: dict[str, Any] = {"weight_ih": None}
        found |= {name: Row.load("param", n, spec) for n, (name, spec) in enumerate(params.items())}
        found |= {name: Matrix(n, spec) for n, (name, spec) in enumerate(matrices.items())}
        rows: list[Any] = [*(Row.load("input", n, spec) for n, spec in enumerate(inputs)), None]
        states: Any = [Row((ir.Node("state", (), n, width),)) for n, width in enumerate((h_width, H)[: builtin.states])]
        return step(rows[0] + found["bias_ih"], states, Weights(**found), rows[1], config)

    new_states = tuple(state.blocks[0] for state in symbolic.trace(traced))
    outputs = new_states if config.outputs_every_state else new_states[:1]
    signature = Signature(
        dtype,
        inputs=tuple(torch.bool if spec.is_bool else dtype for spec in inputs),
        params=(dtype,) * len(params),
        first_states=(dtype,) * builtin.states,
        last_states=(dtype,) * builtin.states,
        outputs=(dtype,) * len(outputs),
        input_needs_grad=tuple(not spec.is_bool for spec in inputs),
        param_needs_grad=(True,) * len(params),
        directions=config.directions,
        projected=(0,),
        reloads_operands=True,
        is_users=False,
    )
    traced_step = ir.Step(tuple(inputs), tuple(params.values()), tuple(matrices.values()), new_states, outputs)
    return LayerCell(traced_step, compile_cell(traced_step, signature), tuple(params), tuple(matrices))
