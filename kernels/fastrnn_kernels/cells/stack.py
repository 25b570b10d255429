"""The modules' front end: a stack of built-in layers as a `Program`."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..arguments import LayerConfig
from ..compiler.program import Map, Name, Program, Projection, Recurrence, Tensors
from .compiled import LayerCell, layer_cell
from .setup import Setup


@functools.lru_cache(maxsize=1024)
def stack_program(setup: Setup, dtype: torch.dtype, has_lengths: bool, is_split: bool) -> Program:
    """It takes x, h0, c0, lengths and resets, then each direction's weights, and then any zoneout masks.

    It returns y and the states, which are the last ones [L*D, B, width], or all of them [L*D, T, B, width].
    With `is_split`, each layer goes through autograd by itself, as it must with dropout or with every state an output.
    """
    config = setup.config
    own = layer_cell(config, setup.H, setup.proj_size, setup.kinds, dtype)
    D, states = config.directions, "hc"[: len(own.step.new_states)]
    arguments: list[Name] = ["x", "h0", "c0", "lengths", "resets"]
    arguments += [(kind, index) for index in range(setup.layers * D) for kind in setup.kinds]
    arguments += [("zoneout_mask", index) for index in range(setup.layers * D) if config.has_zoneout_mask]

    stages: list[Any] = [Map(kind, lambda tensors, T: None) for kind in own.params if kind not in setup.kinds]
    unread: set[Name] = {"h0", "c0"}
    for layer in range(setup.layers):
        if is_split:
            for state in states:
                stages.append(Map((f"{state}0", layer), functools.partial(_layer_of, f"{state}0", layer, D)))
                unread.add((f"{state}0", layer))
        if is_split and layer:
            stages.append(Map("x", functools.partial(_dropout, ("hs", layer - 1), setup.dropout, config)))
        for direction in range(D):
            stages += _direction(own, setup, has_lengths, is_split, layer, direction)
    if is_split:
        stages += [Map(state, functools.partial(_all_layers, state, setup.layers, config)) for state in states]
    return Program(arguments, stages, [("hs", setup.layers - 1), *states], unread, follows_cudnn=True)


def _direction(
    own: LayerCell, setup: Setup, has_lengths: bool, is_split: bool, layer: int, direction: int
) -> list[Any]:
    config = setup.config
    index, states = layer * config.directions + direction, "hc"[: len(own.step.new_states)]
    projection = Projection(
        ("wx", index),
        "x" if layer == 0 or is_split else ("hs", layer - 1),
        ("weight_ih", index),
        N=own.cell.buffers[0].used,
        K=own.cell.outputs.items[0].row_width if layer else setup.input_size,
        dtype=own.cell.signature.dtype,
        gain=("gain_ih", index) if "gain_ih" in setup.kinds else None,
        eps=config.eps,
    )
    recurrence = Recurrence(
        step=own.step,
        cell=own.cell,
        inputs=(("wx", index), ("zoneout_mask", index))[: len(own.step.inputs)],
        params=tuple((kind, index) if kind in setup.kinds else kind for kind in own.params),
        matrices=tuple((kind, index) for kind in own.matrices),
        first_states=tuple((f"{state}0", layer) if is_split else f"{state}0" for state in states),
        lengths="lengths" if has_lengths else None,
        resets="resets",
        reverse=direction == 1,
        outputs=tuple((f"{state}s", layer) for state in states[: len(own.step.outputs)]),
        last_states=tuple((state, layer) if is_split else state for state in states),
        stacked=config.directions * (1 if is_split else setup.layers),
        index=direction if is_split else index,
    )
    return [projection, recurrence]


def _layer_of(name: str, layer: int, directions: int, tensors: Tensors, T: int) -> Tensor | None:
    if layer == 0 and tensors[name] is not None:
        tensors[name] = tensors[name].split(directions)
    return None if tensors[name] is None else tensors[name][layer]


def _dropout(name: Name, rate: float, config: LayerConfig, tensors: Tensors, T: int) -> Tensor:
    """The layer's output is let go of, unless it is among the results."""
    y: Tensor = tensors[name] if config.outputs_every_state else tensors.pop(name)
    return functional.dropout(y, rate) if rate else y


def _all_layers(state: str, layers: int, config: LayerConfig, tensors: Tensors, T: int) -> Tensor:
    if not config.outputs_every_state:
        return torch.cat([tensors[state, layer] for layer in range(layers)])
    return torch.stack([y for layer in range(layers) for y in tensors[f"{state}s", layer].chunk(config.directions, -1)])
