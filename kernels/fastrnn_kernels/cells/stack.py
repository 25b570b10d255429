"""The modules' front end: a stack of built-in layers as a `Program`."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ..arguments import LayerConfig
from ..compiler.program import Map, Name, Program, Projection, Recurrence, Tensors
from .compiled import LayerCell, layer_cell


class Stack(NamedTuple):
    """What a module's program depends on, besides its `LayerConfig`."""

    layers: int
    input_size: int
    hidden_size: int
    proj_size: int
    kinds: tuple[str, ...]  # those of the `Weights` that the module has
    dropout: float  # between the layers
    dtype: torch.dtype
    has_lengths: bool
    is_split: bool  # each layer goes through autograd by itself, as it must with dropout or with every state an output


@functools.lru_cache(maxsize=1024)
def stack_program(layer_fields: tuple[Any, ...], stack_fields: tuple[Any, ...]) -> Program:
    """It takes x, h0, c0, lengths and resets, then each direction's weights, and then any zoneout masks.

    It returns y and the states, which are the last ones [L*D, B, width], or all of them [L*D, T, B, width].
    """
    config, stack = LayerConfig(*layer_fields), Stack(*stack_fields)
    own = layer_cell(config, stack.hidden_size, stack.proj_size, stack.kinds, stack.dtype)
    D, states = config.directions, "hc"[: len(own.step.new_states)]
    arguments: list[Name] = ["x", "h0", "c0", "lengths", "resets"]
    arguments += [(kind, index) for index in range(stack.layers * D) for kind in stack.kinds]
    arguments += [("zoneout_mask", index) for index in range(stack.layers * D) if config.has_zoneout_mask]

    stages: list[Any] = [Map(kind, lambda tensors, T: None) for kind in own.params if kind not in stack.kinds]
    unread: set[Name] = {"h0", "c0"}
    for layer in range(stack.layers):
        if stack.is_split:
            for state in states:
                stages.append(Map((f"{state}0", layer), functools.partial(_layer_of, f"{state}0", layer, D)))
                unread.add((f"{state}0", layer))
        if stack.is_split and layer:
            stages.append(Map("x", functools.partial(_dropout, ("hs", layer - 1), stack.dropout, config)))
        for direction in range(D):
            stages += _direction(own, config, stack, layer, direction)
    if stack.is_split:
        stages += [Map(state, functools.partial(_all_layers, state, stack.layers, config)) for state in states]
    return Program(arguments, stages, [("hs", stack.layers - 1), *states], unread, follows_cudnn=True)


def _direction(own: LayerCell, config: LayerConfig, stack: Stack, layer: int, direction: int) -> list[Any]:
    index, states = layer * config.directions + direction, "hc"[: len(own.step.new_states)]
    projection = Projection(
        ("wx", index),
        "x" if layer == 0 or stack.is_split else ("hs", layer - 1),
        ("weight_ih", index),
        N=own.cell.buffers[0].used,
        K=own.cell.outputs.items[0].row_width if layer else stack.input_size,
        dtype=stack.dtype,
        gain=("gain_ih", index) if "gain_ih" in stack.kinds else None,
        eps=config.eps,
    )
    recurrence = Recurrence(
        step=own.step,
        cell=own.cell,
        inputs=(("wx", index), ("zoneout_mask", index))[: len(own.step.inputs)],
        params=tuple((kind, index) if kind in stack.kinds else kind for kind in own.params),
        matrices=tuple((kind, index) for kind in own.matrices),
        first_states=tuple((f"{state}0", layer) if stack.is_split else f"{state}0" for state in states),
        lengths="lengths" if stack.has_lengths else None,
        resets="resets",
        reverse=direction == 1,
        outputs=tuple((f"{state}s", layer) for state in states[: len(own.step.outputs)]),
        last_states=tuple((state, layer) if stack.is_split else state for state in states),
        stacked=config.directions * (1 if stack.is_split else stack.layers),
        index=direction if stack.is_split else index,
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
