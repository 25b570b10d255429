"""fastrnns's creators and their helpers, under its names and with its arguments and layouts.

Each creator takes fastrnns's seven keywords and makes its own fp32 tensors. Given the same `seed`, the plain LSTMs
all get the same tensors. The creators run the same loops as the built-in models of `bench list`.
"""

import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_sequence, pad_packed_sequence, pad_sequence

from fastrnn_bench import _compat
from fastrnn_bench.models import building
from fastrnn_bench.models.definition import ModelDef
from fastrnn_bench.models.loops import layernorm, lstm, stack
from fastrnn_bench.models.workloads import cells, recurrence, resnets

__all__ = [
    "ModelDef",
    "dropoutlstm_creator",
    "flatten_list",
    "imagenet_cnn_creator",
    "layernorm_pytorch_lstm_creator",
    "lnlstm_creator",
    "lstm_backward_setup",
    "lstm_creator",
    "lstm_inputs",
    "lstm_multilayer_creator",
    "lstm_premul_bias_creator",
    "lstm_premul_creator",
    "lstm_simple_creator",
    "pytorch_lstm_creator",
    "simple_backward",
    "simple_backward_setup",
    "stack_weights",
    "varlen_lstm_backward_setup",
    "varlen_lstm_creator",
    "varlen_lstm_inputs",
    "varlen_pytorch_lstm_creator",
]

_Item = TypeVar("_Item")
_State = tuple[Tensor, Tensor]


def flatten_list(lst: Iterable[Iterable[_Item]]) -> list[_Item]:
    return [item for inner in lst for item in inner]


def stack_weights(weights: Sequence[Sequence[Tensor]]) -> list[Tensor]:
    """Turns a list of weights for each layer into one stacked tensor for each kind of weight."""
    return [torch.stack(kind) for kind in zip(*weights, strict=True)]


def simple_backward_setup(output: Tensor, seed: int | None = None) -> tuple[Tensor, Tensor]:
    _seed(seed)
    return output, torch.randn_like(output)


def lstm_backward_setup(lstm_outputs: Sequence[Any], seed: int | None = None) -> tuple[Tensor, Tensor]:
    return simple_backward_setup(lstm_outputs[0], seed)


def varlen_lstm_backward_setup(forward_output: Sequence[Any], seed: int | None = None) -> tuple[Tensor, Tensor]:
    return simple_backward_setup(pad_sequence(forward_output[0]), seed)


def simple_backward(output: Tensor, grad_output: Tensor, **kwargs: Any) -> None:
    output.backward(grad_output, **kwargs)


def lstm_inputs(
    seqLength: int = 100,
    numLayers: int = 1,
    inputSize: int = 512,
    hiddenSize: int = 512,
    miniBatch: int = 64,
    dropout: float = 0.0,
    return_module: bool = False,
    device: Any = "cuda",
    seed: int | None = None,
) -> tuple[Tensor, _State, Any, Any]:
    """Returns x, (h0, c0), the weights of a new nn.LSTM by layer, and that module or None."""
    _seed(seed)
    x = torch.randn(seqLength, miniBatch, inputSize, device=device)
    h0, c0 = (torch.randn(numLayers, miniBatch, hiddenSize, device=device) for _ in range(2))
    module = nn.LSTM(inputSize, hiddenSize, numLayers, dropout=dropout).to(device)
    return x, (h0, c0), module.all_weights, module if return_module else None


def varlen_lstm_inputs(
    minlen: int | None = None, maxlen: int | None = None, seqLength: int = 100, **kwargs: Any
) -> tuple[list[Tensor], Tensor, _State, Any, Any]:
    """The sequences, their lengths, and the rest as from `lstm_inputs`, whose keywords it takes.

    Lengths lie from `minlen` to below `maxlen`; by default, from 30% to 99% of `seqLength`. They are seeded even
    without a `seed`.
    """
    shortest, end = recurrence.length_range(maxlen or seqLength)
    shortest, end = minlen or shortest, maxlen or end
    x, *rest = lstm_inputs(seqLength=end - 1, **kwargs)
    generator = torch.Generator().manual_seed(kwargs.get("seed") or 0)
    lengths = torch.randint(shortest, end, x.shape[1:2], generator=generator)
    sequences = [x[:length, row].contiguous() for row, length in enumerate(lengths.tolist())]
    return sequences, lengths, *rest  # type: ignore[return-value]


def pytorch_lstm_creator(**kwargs: Any) -> ModelDef:
    x, state, weights, module = lstm_inputs(return_module=True, **kwargs)
    return _lstm_model([x, state], weights, module)


def layernorm_pytorch_lstm_creator(**kwargs: Any) -> ModelDef:
    """A plain LSTM plus the norms' work: a lower bound for a layer-norm LSTM's cost. It has no backward pass."""
    plain = pytorch_lstm_creator(**kwargs)
    norms = layernorm.NormCost(plain.inputs[1][1])

    def forward(x: Tensor, state: _State) -> tuple[Tensor, _State]:
        y, (h, c) = plain.forward(x, state)
        return y, (h, norms(c, len(x)))

    return plain._replace(forward=forward, backward=None)


def lstm_creator(script: bool = True, **kwargs: Any) -> ModelDef:
    return _loop_model(lstm.layer, script, kwargs)


def lstm_premul_creator(script: bool = True, **kwargs: Any) -> ModelDef:
    return _loop_model(lstm.premul_layer, script, kwargs)


def lstm_premul_bias_creator(script: bool = True, **kwargs: Any) -> ModelDef:
    return _loop_model(lstm.premul_bias_layer, script, kwargs)


def lstm_simple_creator(script: bool = True, **kwargs: Any) -> ModelDef:
    """Returns only the top layer's final (h, c). The initial states are [B, H] for one layer, else [L, B, H]."""
    x, state, weights, _ = lstm_inputs(**kwargs)
    loop = _maybe_scripted(lstm.final_state, script)

    def forward(x: Tensor, h0: Tensor, c0: Tensor, *flat: Tensor) -> _State:
        h, c = loop(x, h0.view(-1, *h0.shape[-2:]), c0.view(-1, *c0.shape[-2:]), _by_layer(flat))
        return h[-1], c[-1]

    return _lstm_model([x, *(half.squeeze(0) for half in state), *flatten_list(weights)], weights, forward)


def lstm_multilayer_creator(script: bool = True, **kwargs: Any) -> ModelDef:
    """Returns the output and only the top layer's final states."""
    x, state, weights, _ = lstm_inputs(**kwargs)
    loop = _maybe_scripted(lstm.all_layers, script)

    def forward(x: Tensor, state: _State, flat: Sequence[Tensor]) -> tuple[Tensor, _State]:
        y, h, c = loop(x, *state, _by_layer(flat))
        return y, (h[-1:], c[-1:])

    return _lstm_model([x, state, flatten_list(weights)], weights, forward)


def lnlstm_creator(script: bool = True, decompose_layernorm: bool = False, **kwargs: Any) -> ModelDef:
    """States go in and come out as a list of (h, c), one for each layer."""
    x, state, plain_weights, _ = lstm_inputs(**kwargs)
    weights = []
    for w_ih, w_hh, b_ih, b_hh in plain_weights:
        named = {"weight_ih": w_ih, "weight_hh": w_hh, "bias_ih": b_ih, "bias_hh": b_hh}
        gate, cell = torch.ones_like(b_ih), torch.ones_like(w_hh[0])
        norms = {"gain_ih": gate, "gain_hh": gate * recurrence.RECURRENT_GAIN, "gain_c": cell, "bias_c": cell * 0}
        weights.append(named | {kind: tensor.requires_grad_() for kind, tensor in norms.items()})
    norm = layernorm.decomposed_norm if decompose_layernorm else layernorm.norm
    layer = layernorm.lstm_layer("carried", norm)
    forward = _with_listed_states(_stack(layer, script, len(weights)), [[named] for named in weights])
    return _lstm_model([x, list(zip(*state, strict=True))], [named.values() for named in weights], forward)


def dropoutlstm_creator(script: bool = True, **kwargs: Any) -> ModelDef:
    """Dropout of 0.4 between layers. States go in and come out as a list of (h, c), one for each layer."""
    x, state, weights, _ = lstm_inputs(**kwargs)
    forward = _with_listed_states(_stack(lstm.layer, script, len(weights), cells.DROPOUT), weights)
    return _lstm_model([x, list(zip(*state, strict=True))], weights, forward)


def varlen_pytorch_lstm_creator(**kwargs: Any) -> ModelDef:
    sequences, _, state, weights, module = varlen_lstm_inputs(return_module=True, **kwargs)

    def forward(sequences: list[Tensor], state: _State) -> tuple[Tensor, _State]:
        y, state = module(pack_sequence(sequences, enforce_sorted=False), state)
        return pad_packed_sequence(y)[0], state

    return _lstm_model([sequences, state], weights, forward)


def varlen_lstm_creator(script: bool = False, **kwargs: Any) -> ModelDef:
    """One sequence at a time. Returns lists: the outputs of [length, 1, H], and the states of [L, 1, H]."""
    sequences, _, state, weights, _ = varlen_lstm_inputs(**kwargs)
    layers = _stack(lstm.layer, script, len(weights))

    def forward(sequences: list[Tensor], state: _State, *flat: Tensor) -> tuple[list[Tensor], tuple[Any, Any]]:
        rows = zip(sequences, *(half.split(1, 1) for half in state), strict=True)
        results = [layers(sequence[:, None], initial, _by_layer(flat)) for sequence, *initial in rows]
        return [y for y, _ in results], ([h for _, (h, _) in results], [c for _, (_, c) in results])

    model = _lstm_model([sequences, state, *flatten_list(weights)], weights, forward)
    return model._replace(backward_setup=varlen_lstm_backward_setup)


def imagenet_cnn_creator(arch: Callable[[], nn.Module], jit: bool = True) -> Callable[..., ModelDef]:
    """The creator of a model such as `torchvision.models.resnet18`, which runs on 32 images and ignores the sizes."""

    def creator(device: Any = "cuda", seed: int | None = None, **sizes: Any) -> ModelDef:
        _seed(seed)
        model = arch().to(device)
        images = torch.randn(resnets.BATCH, 3, resnets.IMAGE_SIDE, resnets.IMAGE_SIDE, device=device)
        if jit and _has_torchscript_or_warn("trace"):
            model = _compat.jit_trace(model, images)
        return ModelDef((images,), list(model.parameters()), model, simple_backward_setup, simple_backward)

    return creator


def _seed(seed: int | None) -> None:
    if seed is not None:
        torch.manual_seed(seed)


def _lstm_model(inputs: list[Any], weights: Iterable[Iterable[Tensor]], forward: Callable[..., Any]) -> ModelDef:
    return ModelDef(inputs, flatten_list(weights), forward, lstm_backward_setup, simple_backward)


def _loop_model(layer: stack.Layer, script: bool, sizes: dict[str, Any]) -> ModelDef:
    x, state, weights, _ = lstm_inputs(**sizes)
    layers = _stack(layer, script, len(weights))
    inputs = [x, state, *flatten_list(weights)]
    return _lstm_model(inputs, weights, lambda x, state, *flat: layers(x, state, _by_layer(flat)))


def _stack(layer: stack.Layer, script: bool, count: int, dropout: float = 0.0) -> stack.Stack:
    return stack.Stack([_maybe_scripted(layer, script) for _ in range(count)], dropout=dropout)


def _maybe_scripted(loop: Callable[..., Any], script: bool) -> Callable[..., Any]:
    return building.script(loop) if script and _has_torchscript_or_warn("script") else loop


def _has_torchscript_or_warn(function: str) -> bool:
    if not (available := _compat.has_torchscript(function)):
        warnings.warn(f"torch {torch.__version__} has no TorchScript, so this model runs eagerly", stacklevel=1)
    return available


def _by_layer(flat: Sequence[Tensor]) -> list[list[Tensor]]:
    return [list(flat[start : start + 4]) for start in range(0, len(flat), 4)]


def _with_listed_states(layers: stack.Stack, weights: Sequence[Iterable[Any]]) -> Callable[..., Any]:
    def forward(x: Tensor, states: Sequence[_State]) -> tuple[Tensor, list[_State]]:
        y, (h, c) = layers(x, list(zip(*states, strict=True)), weights)
        return y, list(zip(h, c, strict=True))

    return forward
