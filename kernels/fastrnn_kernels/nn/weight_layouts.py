"""Weights in the layouts of Haste, DI-engine and fastrnns.

Each layout is one function that exports a module, and one that reads such a state_dict. Loading first compares the
given names and shapes with those of an export, so a mismatch is named before anything is changed.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..cells.setup import setup_of
from .modules import GRU, LSTM, IndRNN, LayerNormGRU, LayerNormIndRNN, LayerNormLSTM
from .recurrent import Recurrent

State = dict[str, Tensor]


def export_weights(module: Recurrent, layout: str) -> State:
    """The state_dict with which the matching module of another project computes what `module` does.

    layout: "haste", "di-engine", "di-engine-fused" or "fastrnns".
    """
    if layout not in _LAYOUTS:
        raise ValueError(f"layout must be one of {', '.join(map(repr, _LAYOUTS))}, got {layout!r}")
    if not isinstance(module, Recurrent):
        raise TypeError(f"Expected a module of fastrnn_kernels, got {type(module).__module__}.{type(module).__name__}")
    _require(module.bias and not module.proj_size, layout, "bias=True and no proj_size")
    _require(module.eps == 1e-5 or (layout, module.eps) == ("fastrnns", 0), layout, "eps=1e-5")
    with torch.no_grad():
        exported = _LAYOUTS[layout].export(module)
        return {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in exported.items()}


def load_weights(module: Recurrent, state_dict: Mapping[str, Tensor], layout: str) -> None:
    """Loads the state_dict of another project's module, in one of the layouts that `export_weights` names."""
    expected = export_weights(module, layout)
    state_dict = {name: tensor for name, tensor in state_dict.items() if name not in _LAYOUTS[layout].ignored}
    missing, unexpected = expected.keys() - state_dict.keys(), state_dict.keys() - expected.keys()
    if missing or unexpected:
        raise ValueError(
            f"These are not the {layout} weights of a {module}: "
            f"missing {sorted(missing)}, unexpected {sorted(unexpected)}"
        )
    for name, tensor in expected.items():
        if state_dict[name].shape != tensor.shape:
            raise ValueError(
                f"{name} has shape {list(state_dict[name].shape)}, but {module} needs {list(tensor.shape)}"
            )
    with torch.no_grad():
        module.load_state_dict(_LAYOUTS[layout].read(module, dict(state_dict)))


def _require(condition: object, layout: str, needed: str) -> None:
    if not condition:
        raise ValueError(f"The {layout} layout needs a module with {needed}: any other computes a different function")


def _layers(module: Recurrent) -> list[Any]:
    setup = setup_of(module)
    return setup.by_direction(setup.weights_of(module))


def _reorder(tensor: Any, order: tuple[int, ...]) -> Tensor:
    """Reorders the gates along the last axis. Each order here is its own inverse."""
    blocks = tensor.chunk(len(order), -1)
    return torch.cat([blocks[gate] for gate in order], -1)


def _haste_order(module: Recurrent) -> tuple[int, ...]:
    return {"LSTM": (0, 2, 1, 3), "GRU": (1, 0, 2)}.get(module.mode, (0,))


def _export_haste(module: Recurrent) -> State:
    known = LSTM, GRU, IndRNN, LayerNormLSTM, LayerNormGRU, LayerNormIndRNN
    _require(isinstance(module, known), "haste", "an LSTM, GRU or IndRNN cell")
    _require(module.num_layers == 1 and not module.bidirectional, "haste", "one layer and one direction")
    _require(not isinstance(module, LayerNormLSTM) or module.cell_norm == "output", "haste", 'cell_norm="output"')
    (w,) = _layers(module)
    gated = {"kernel": w.weight_ih.T}
    gated |= {"recurrent_scale": w.weight_hh} if w.weight_hh.dim() == 1 else {"recurrent_kernel": w.weight_hh.T}
    gated |= (
        {"bias": w.bias_ih, "recurrent_bias": w.bias_hh} if module.mode == "GRU" else {"bias": w.bias_ih + w.bias_hh}
    )
    if w.gain_ih is not None:  # Haste's IndRNN has a second gain that it never reads
        gated["gamma"] = torch.stack([w.gain_ih, torch.ones_like(w.gain_ih) if w.gain_hh is None else w.gain_hh])
    state = {name: _reorder(tensor, _haste_order(module)) for name, tensor in gated.items()}
    return state if w.gain_c is None else state | {"gamma_h": w.gain_c, "beta_h": w.bias_c}


def _read_haste(module: Recurrent, state: State) -> State:
    cell_norm = {"gain_c": state.pop("gamma_h"), "bias_c": state.pop("beta_h")} if module.cell_norm else {}
    state = {name: _reorder(tensor, _haste_order(module)) for name, tensor in state.items()}
    ours = {"weight_ih": state["kernel"].T, **cell_norm}
    ours["weight_hh"] = state["recurrent_scale"] if "recurrent_scale" in state else state["recurrent_kernel"].T
    biases = (state["bias"], state["recurrent_bias"]) if module.mode == "GRU" else (state["bias"] / 2,) * 2
    ours["bias_ih"], ours["bias_hh"] = biases
    if "gamma" in state:
        ours["gain_ih"], ours["gain_hh"] = state["gamma"]
    return {f"{kind}_l0": ours[kind] for kind in setup_of(module).kinds}


_DI_ORDER = (0, 1, 3, 2)
_DI_SCRATCH_BUFFERS = (
    *("xbuf", "hbuf", "ifog", "hn", "cn", "ym", "ln_in", "ln_mean", "ln_rstd", "dropout_mask"),
    *("dgate", "dx", "dwx", "dwh", "dbias", "d_ln_gamma", "d_ln_beta"),
)


def _export_di_engine(module: Recurrent) -> State:
    same_form = isinstance(module, LayerNormLSTM) and module.cell_norm is None and not module.bidirectional
    _require(same_form, "di-engine", "a LayerNormLSTM cell, cell_norm=None and one direction")
    layers = _layers(module)
    state = {"bias": torch.stack([w.bias_ih + w.bias_hh for w in layers])}
    for layer, w in enumerate(layers):
        state |= {f"wx.{layer}": w.weight_ih.T, f"wh.{layer}": w.weight_hh.T}
        for norm, gain in enumerate([w.gain_ih, w.gain_hh], 2 * layer):
            state |= {f"norm.{norm}.weight": gain, f"norm.{norm}.bias": torch.zeros_like(gain)}
    return {name: _reorder(tensor, _DI_ORDER) for name, tensor in state.items()}


def _read_di_engine(module: Recurrent, state: State) -> State:
    state = {name: _reorder(tensor, _DI_ORDER) for name, tensor in state.items()}
    ours = {}
    for layer in range(module.num_layers):
        for side, matrix, norm in ("ih", "wx", 2 * layer), ("hh", "wh", 2 * layer + 1):
            ours[f"weight_{side}_l{layer}"] = state[f"{matrix}.{layer}"].T
            ours[f"gain_{side}_l{layer}"] = state[f"norm.{norm}.weight"]
            ours[f"bias_{side}_l{layer}"] = state["bias"][layer] / 2 + state[f"norm.{norm}.bias"]
    return ours


def _di_engine_fused_parts(module: Recurrent) -> dict[str, list[str]]:
    """Each fused tensor is these plain ones, end to end."""
    layers, norms = range(module.num_layers), range(2 * module.num_layers)
    return {
        "wx": [f"wx.{layer}" for layer in layers],
        "wh": [f"wh.{layer}" for layer in layers],
        "bias": ["bias"],
        "ln_gamma": [f"norm.{norm}.weight" for norm in norms],
        "ln_beta": [f"norm.{norm}.bias" for norm in norms],
    }


def _export_di_engine_fused(module: Recurrent) -> State:
    plain, state = _export_di_engine(module), {}
    for name, parts in _di_engine_fused_parts(module).items():
        flat = torch.cat([plain[part].flatten() for part in parts])
        state[name] = flat.view(module.num_layers, -1) if name.startswith("ln_") else flat
    return state


def _read_di_engine_fused(module: Recurrent, state: State) -> State:
    plain = _export_di_engine(module)
    for name, parts in _di_engine_fused_parts(module).items():
        pieces = state[name].flatten().split([plain[part].numel() for part in parts])
        plain |= {part: piece.view(plain[part].shape) for part, piece in zip(parts, pieces, strict=True)}
    return _read_di_engine(module, plain)


_FASTRNNS_KINDS = {
    "weight_ih": "weight_ih",
    "weight_hh": "weight_hh",
    "layernorm_i.weight": "gain_ih",
    "layernorm_i.bias": "bias_ih",
    "layernorm_h.weight": "gain_hh",
    "layernorm_h.bias": "bias_hh",
    "layernorm_c.weight": "gain_c",
    "layernorm_c.bias": "bias_c",
}


def _fastrnns_names(module: Recurrent) -> dict[str, str]:
    """The names in the state_dict of fastrnns's `script_lnlstm` -> ours."""
    _require(module.cell_norm == "carried", "fastrnns", 'a LayerNormLSTM cell and cell_norm="carried"')
    directions = ["directions.0.", "directions.1."] if module.bidirectional else [""]
    cells = [f"layers.{layer}.{direction}cell." for layer in range(module.num_layers) for direction in directions]
    pairs = zip(cells, setup_of(module).suffixes, strict=True)
    return {cell + theirs: kind + suffix for cell, suffix in pairs for theirs, kind in _FASTRNNS_KINDS.items()}


def _export_fastrnns(module: Recurrent) -> State:
    return {theirs: getattr(module, ours) for theirs, ours in _fastrnns_names(module).items()}


def _read_fastrnns(module: Recurrent, state: State) -> State:
    return {ours: state[theirs] for theirs, ours in _fastrnns_names(module).items()}


class _Layout(NamedTuple):
    export: Callable[[Recurrent], State]
    read: Callable[[Recurrent, State], State]
    ignored: tuple[str, ...] = ()  # entries of a real state_dict that are no weights


_LAYOUTS = {
    "haste": _Layout(_export_haste, _read_haste),
    "di-engine": _Layout(_export_di_engine, _read_di_engine),
    "di-engine-fused": _Layout(_export_di_engine_fused, _read_di_engine_fused, _DI_SCRATCH_BUFFERS),
    "fastrnns": _Layout(_export_fastrnns, _read_fastrnns),
}
