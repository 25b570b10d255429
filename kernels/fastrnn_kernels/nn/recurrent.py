"""What all the modules share: a call's way through layers and directions."""

import math
from functools import partial
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .. import autograd, plain
from ..cells import CELLS
from ..engines.single import run_step
from ..layer import Direction, Form, Masks, Weights
from .builtin import run_builtin
from .call import Call, answer, read_call, unpack
from .route import BUILTIN, CUDNN, LOOP, Choice, Route, check_engine, route, stacks


class Recurrent(nn.RNNBase):
    """Not a subclass of nn.LSTM, nn.GRU or nn.RNN, because torch.compile refuses every instance of those."""

    # These defaults also serve modules that `convert` made from torch's.
    zoneout = 0.0
    dropconnect = 0.0
    forget_bias: float | None = None
    engine = "auto"
    eps = 1e-5
    cell_norm: str | None = None

    _has_builtin = True  # torch has an operator for this cell, so the parameters are kept in cuDNN's layout

    def forward(self, input: Any, hx: Any = None, lengths: Any = None, resets: Tensor | None = None) -> tuple[Any, Any]:
        """As torch.nn's modules, and optionally:

        lengths: B integers. Past its length a sequence outputs zeros and keeps its state; the reverse direction
            starts there.
        resets: bool, the input's shape without its last axis. Every layer's state is zeroed before such a step.
        """
        layers = [self._weights(suffix) for suffix in self._suffixes()]
        call = read_call(self, layers[0].weight_ih, input, hx, lengths, resets)
        form = self._form()
        choice = route(self, call, form, layers[0])
        if choice.backend == CUDNN:  # which casts for autocast by itself
            self._update_flat_weights()
            return answer(self, call, *run_builtin(self, call, self._flat_weights))  # type: ignore[arg-type]
        self._check_weights(layers)
        if not call.autocast:
            return answer(self, call, *self._run(choice, form, call, layers))
        call.x, call.states = call.x.to(call.dtype), [state.to(call.dtype) for state in call.states]
        layers = [Weights(*[w if w is None else w.to(call.dtype) for w in layer]) for layer in layers]  # type: ignore[arg-type]
        with torch.autocast(call.x.device.type, enabled=False):
            return answer(self, call, *self._run(choice, form, call, layers))

    def reset_parameters(self) -> None:
        """torch's draws, in torch's order; then what the extras prescribe."""
        H = self.hidden_size
        with torch.no_grad():
            for name, parameter in self.named_parameters():
                if name.startswith("gain_"):
                    parameter.fill_(1)
                elif name.startswith("bias_c"):
                    parameter.zero_()
                elif name.startswith("weight_hh") and parameter.dim() == 1:
                    parameter.uniform_(-0.5, 0.5)
                else:
                    nn.init.uniform_(parameter, -1 / math.sqrt(H), 1 / math.sqrt(H))
                if self.forget_bias is not None and name.startswith(("bias_ih", "bias_hh")):
                    parameter[H : 2 * H] = self.forget_bias if name.startswith("bias_ih") else 0

    def flatten_parameters(self) -> None:
        """Only a hand-over to cuDNN profits from this; the kernels take the parameters wherever they lie."""
        if self._has_builtin and not torch.compiler.is_compiling():
            super().flatten_parameters()

    def extra_repr(self) -> str:
        names = "zoneout", "dropconnect", "forget_bias", "engine", "eps", "cell_norm"
        changed = [name for name in names if getattr(self, name) != getattr(type(self), name)]
        return ", ".join([super().extra_repr(), *(f"{name}={getattr(self, name)!r}" for name in changed)])

    def _set_extras(self, num_layers: int, zoneout: float, dropconnect: float, engine: str) -> None:
        if isinstance(num_layers, bool):  # Haste's third argument is batch_first, and True would pass for 1
            raise TypeError(f"num_layers must be an integer, got {num_layers}. Pass batch_first by name.")
        for name, rate in ("zoneout", zoneout), ("dropconnect", dropconnect):
            if isinstance(rate, bool) or not isinstance(rate, Real) or not 0 <= rate <= 1:
                raise ValueError(f"{name} must be a number from 0 to 1, got {rate!r}")
        check_engine(engine)
        self.zoneout, self.dropconnect, self.engine = float(zoneout), float(dropconnect), engine

    def _cell(self) -> str:
        return self.mode.lower().removeprefix("rnn_")

    def _form(self) -> Form:
        directions, zoneout = 2 if self.bidirectional else 1, 0.0 if self.training else float(self.zoneout)
        return Form(self._cell(), directions, self.cell_norm == "carried", float(self.eps), zoneout)

    def _suffixes(self) -> list[str]:
        """The parameter names' endings, in the order of the states: layer * directions + direction."""
        directions = ("", "_reverse") if self.bidirectional else ("",)
        return [f"_l{layer}{direction}" for layer in range(self.num_layers) for direction in directions]

    def _parameter_kinds(self) -> list[str]:
        return ["weight_ih", "weight_hh"] + ["bias_ih", "bias_hh"] * self.bias + ["weight_hr"] * (self.proj_size > 0)

    def _shapes(self, index: int) -> tuple[tuple[int, ...], ...]:
        """Of each of the `Weights` that the layer and direction with this index may have."""
        cell, H, directions = CELLS[self._cell()], self.hidden_size, 2 if self.bidirectional else 1
        rows, width = cell.gates * H, self.proj_size or H
        weight_ih = rows, self.input_size if index < directions else directions * width
        weight_hh = (H,) if cell.diagonal else (rows, width)
        return weight_ih, weight_hh, (rows,), (rows,), (rows,), (rows,), (H,), (H,), (self.proj_size, H)

    def _check_weights(self, layers: list[Weights]) -> None:
        """The kernels and cuBLAS take bare pointers, so nothing further down would notice a stray parameter."""
        dtype, device = layers[0].weight_ih.dtype, layers[0].weight_ih.device
        for index, layer in enumerate(layers):
            for kind, weight, shape in zip(Weights._fields, layer, self._shapes(index), strict=True):
                if weight is not None and (weight.dtype != dtype or weight.device != device or weight.shape != shape):
                    raise RuntimeError(
                        f"{kind}{self._suffixes()[index]} is {weight.dtype} {list(weight.shape)} on {weight.device}, "
                        f"but should be {dtype} {list(shape)} on {device}"
                    )

    def _weights(self, suffix: str) -> Weights:
        """Looked up at every call, so that no way of replacing a parameter leaves a stale one."""
        table: dict[str, Any] = self._parameters  # far quicker than getattr, but parametrized weights are not in it
        found = {}
        for kind in self._parameter_kinds():
            name = kind + suffix
            found[kind] = table[name] if name in table else getattr(self, name)
        return Weights(**found)

    def _run(self, choice: Choice, form: Form, call: Call, layers: list[Weights]) -> tuple[Tensor, list[Tensor]]:
        if choice.single_step:
            return run_step(choice.single_step, form.zoneout, call.x, call.states, layers, call.resets)
        if choice.backend == BUILTIN:
            return run_builtin(self, call, [weight for layer in layers for weight in layer if weight is not None])
        if call.packed is not None:
            x, lengths, places = unpack(call.packed, call.x)
            y, states = self._run_layers(choice, form, x, call.states, layers, Masks(lengths))
            return y.flatten(0, 1).index_select(0, places), states
        x = call.x
        if call.lengths is not None:  # a NaN in the padding would reach weight_ih's gradient, as 0 * NaN
            x = torch.where((torch.arange(x.shape[0], device=x.device)[:, None] < call.lengths)[..., None], x, 0)
        return self._run_layers(choice, form, x, call.states, layers, Masks(call.lengths, call.resets))

    def _run_layers(
        self, choice: Choice, form: Form, x: Tensor, states: list[Tensor], layers: list[Weights], masks: Masks
    ) -> tuple[Tensor, list[Tensor]]:
        """Every random mask is drawn here, so the kernels and the plain loop get the same ones from one seed."""
        run = plain.run_layer if choice.backend == LOOP else partial(autograd.run_layers, choice.plan)
        parts = 1 if stacks(self, choice, x, layers[0]) else self.num_layers
        first: list[Any] = [(state,) if parts == 1 else state.chunk(parts) for state in states]
        h0s, c0s = first + [[None] * parts] * (2 - len(states))
        lasts, size = [], len(layers) // parts
        for part in range(parts):
            if part > 0 and self.training and self.dropout > 0:
                x = functional.dropout(x.contiguous(), self.dropout)
            directions = [self._regularise(x, weights, masks) for weights in layers[part * size : (part + 1) * size]]
            x, *last = run(form, x, h0s[part], c0s[part], directions)
            lasts.append(last)
        hs, cs = zip(*lasts, strict=True)
        return x, [_joined(hs), _joined(cs)] if self.mode == "LSTM" else [_joined(hs)]

    def _regularise(self, x: Tensor, weights: Weights, masks: Masks) -> Direction:
        if self.training and self.zoneout > 0:
            shape = (*x.shape[:2], weights.weight_hh.shape[-1])
            masks = Masks(*masks[:2], x.new_empty(shape, dtype=torch.bool).bernoulli_(1 - self.zoneout))
        if self.training and self.dropconnect > 0:
            weights = Weights(weights.weight_ih, functional.dropout(weights.weight_hh, self.dropconnect), *weights[2:])
        return Direction(weights, masks)


def explain(module: Recurrent, input: Any, hx: Any = None, lengths: Any = None, resets: Tensor | None = None) -> Route:
    """What `module(input, ...)` would run, as `.backend`, and why, as `.reason`. Nothing is compiled or launched."""
    if not isinstance(module, Recurrent):
        raise TypeError(
            f"explain takes a module of fastrnn_kernels, got {type(module).__module__}.{type(module).__name__}"
        )
    weights = module._weights("_l0")
    call = read_call(module, weights.weight_ih, input, hx, lengths, resets)
    return Route(*route(module, call, module._form(), weights)[:2])


def _joined(tensors: tuple[Tensor, ...]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors)
