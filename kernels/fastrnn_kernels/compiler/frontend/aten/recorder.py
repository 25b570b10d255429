"""Records the ATen operators that a function calls as a graph without mutation.

An in-place operator gives its tensor a new value, and a write into a view gives one to the view's base.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .... import _compat
from .. import trees
from ..refusal import Refusal
from . import graph
from .decompositions import DECOMPOSITIONS
from .graph import Kind, Value
from .views import DETACHED, UNSEEN_CHANGE, View, views_of

# Operators whose result takes no more than its shape from their tensors, with the number or the argument that fills it.
FILLS: dict[str, float | str] = {
    **dict.fromkeys(["empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"], 0),
    **dict.fromkeys(["zeros", "zeros_like", "new_zeros", "zero"], 0),
    **dict.fromkeys(["ones", "ones_like", "new_ones"], 1),
    **dict.fromkeys(["full", "full_like", "new_full"], "fill_value"),
    "scalar_tensor": "s",
    "fill": "value",
}
DRAWS = {"rand": "uniform_", "rand_like": "uniform_", "randn": "normal_", "randn_like": "normal_"}


@dataclass(eq=False)
class Alias:
    """What a tensor holds: a value of its own, or a view of another tensor's."""

    value: Value
    base: Alias | None = None
    view: View = DETACHED
    base_value: Value | None = None  # from which `value` was read
    protected: str = ""  # what the tensor is, if it may not be changed

    def read(self) -> Value:
        if self.base is not None and (base_value := self.base.read()) is not self.base_value:
            if self.view is DETACHED and self.value.differentiable:
                raise Refusal(UNSEEN_CHANGE)
            self.value, self.base_value = self.view.read(base_value), base_value
        return self.value

    def write(self, new: Value) -> None:
        if self.protected:
            raise Refusal(f"the cell changes {self.protected} in place")
        if self.base is None:
            self.value = new
        else:
            self.base.write(self.view.write(self.base.read(), new))
            if self.view is DETACHED:  # It has a history of its own. Torch's factories return such a view.
                self.value, self.base_value = new, self.base.read()

    def viewed(self, view: View) -> Alias:
        base_value = self.read()
        return Alias(view.read(base_value), self, view, base_value)


class Recorder(_compat.dynamo.DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self._aliases: dict[int, tuple[Tensor, Alias]] = {}  # holding the tensor keeps its id from being reused
        self.always_tracks = False  # gradients, even under no_grad
        self.checks: list[tuple[Value, str]] = []

    def bind(self, tensor: Tensor, value: Value, protected: str = "") -> None:
        self._aliases[id(tensor)] = tensor, Alias(value, protected=protected)

    def value_of(self, tensor: Tensor) -> Value:
        return self._alias(tensor).read()

    def _tracks_gradients(self) -> bool:
        return self.always_tracks or torch.is_grad_enabled()

    def _alias(self, tensor: Tensor) -> Alias:
        if id(tensor) not in self._aliases:
            raise Refusal("the cell reads a tensor that is not among its arguments")
        return self._aliases[id(tensor)][1]

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = op.__name__.partition(".")[0]
        if op.namespace == "prim":  # a fake tensor is being asked for its device
            return op(*args, **kwargs)
        if op.namespace != "aten":
            raise Refusal(f"{op.namespace}::{name} is not one of torch's own operators")
        if name == "_linalg_check_errors":
            return self.checks.append((self.value_of(args[0]), args[1]))
        with self:
            result = DECOMPOSITIONS.get(name, op.decompose)(*args, **kwargs)
        if result is not NotImplemented:
            return result

        result = op(*args, **kwargs)
        results = list(result) if isinstance(result, (tuple, list)) else [result]
        given = _compat.dynamo.named_arguments(op, args, kwargs)
        written = _compat.dynamo.written_arguments(op)
        if not all(isinstance(tensor, Tensor) for tensor in results) or written not in ([], [0]):
            raise Refusal(f"{name} does more than return tensors")
        name = name.removesuffix("_") if written else name
        if name == "lift_fresh":
            self.bind(result, _literal(args[0]))
        elif not (written and name in ("t", "transpose")) and (views := views_of(name, given, results)) is not None:
            base = self._alias(args[0]) if self._tracks_gradients() else self._alias(args[0]).viewed(DETACHED)
            for tensor, view in zip(results, views, strict=True):
                self._aliases[id(tensor)] = tensor, base.viewed(view)
        elif torch.Tag.inplace_view in op.tags or name.startswith("as_strided"):
            raise Refusal(f"{name} depends on how a tensor lies in memory")
        elif written:
            self._write(name, op, args, kwargs, given)
        else:
            self._bind_results(self._value(name, op, args, kwargs, given, results[0]), result, op.is_view)
        return result

    def _bind_results(self, value: Value, result: Any, is_view: bool) -> None:
        protected = ""
        if is_view:  # one that views.py does not know, such as `unfold`, so a write to it or its base would be lost
            protected = f"the memory that {value.name} views"
            for tensor, alias in self._aliases.values():
                if alias.base is None and tensor.untyped_storage() is trees.leaves(result)[0].untyped_storage():
                    alias.protected = alias.protected or protected
        if isinstance(result, Tensor):
            self.bind(result, value, protected)
            return
        for index, tensor in enumerate(result):
            item = graph.derive("getitem", (value, index), tensor.shape, tensor.dtype, tensor.device)
            self.bind(tensor, item, protected)

    def _write(self, name: str, op: Any, args: Any, kwargs: Any, given: dict[str, Any]) -> None:
        target = args[0]
        if torch.Tag.nondeterministic_seeded in op.tags:
            new = _draw(f"{name}_", args[1:], kwargs, target)
        elif isinstance(target, Tensor) and (functional := _compat.dynamo.out_of_place(name, op)):
            like = functional(*args, **kwargs)  # which may promote, or give booleans
            new = graph.cast(self._value(name, functional, args, kwargs, given, like), target.dtype)
        else:
            raise Refusal(f"{op.__name__} has no counterpart that leaves its argument as it is")
        alias = self._alias(target)
        (alias if self._tracks_gradients() else alias.viewed(DETACHED)).write(new)

    def _value(self, name: str, op: Any, args: Any, kwargs: Any, given: dict[str, Any], like: Tensor) -> Value:
        fill = FILLS.get(name)
        source = given[fill] if isinstance(fill, str) else given["src"] if name == "copy" else fill
        if isinstance(source, Tensor):
            return graph.expand(graph.cast(self._operand(source), like.dtype, like.device), like.shape)
        if source is not None:
            return graph.full(source, like)
        if name in DRAWS:
            return _draw(DRAWS[name], (), {"generator": given.get("generator")}, like)
        if torch.Tag.nondeterministic_seeded in getattr(op, "tags", ()):
            raise Refusal(f"{name} draws random numbers in a way that cannot be done for all steps at once")
        if given.get("scale_grad_by_freq"):
            raise Refusal(f"{name} with scale_grad_by_freq would count the indices of all steps together")
        args, kwargs = trees.map_leaves(self._operand, (args, kwargs))
        if name in ("clone", "_to_copy"):
            return graph.cast(args[0], like.dtype, like.device)
        if name == "cat":
            return graph.cast(graph.cat(args[0], given["dim"] % like.dim()), like.dtype)
        return graph.derive(op, args, like.shape, like.dtype, like.device, kwargs)

    def _operand(self, given: Any) -> Any:
        if not isinstance(given, Tensor):
            return given
        return self.value_of(given) if self._tracks_gradients() else graph.detach(self.value_of(given))


def _literal(tensor: Tensor) -> Value:
    with _compat.dynamo.without_dispatch_modes():
        if tensor.numel() == 1:
            return graph.full(tensor.item(), tensor)
        return graph.derive("tensor", (tensor.tolist(),), tensor.shape, tensor.dtype, tensor.device)


def _draw(method: str, args: Any, kwargs: dict[str, Any], like: Tensor) -> Value:
    if kwargs.get("generator") is not None or any(isinstance(given, Tensor) for given in args):
        raise Refusal(f"{method} is given a generator or a tensor")
    return Value("draw", (method, *args), tuple(like.shape), like.dtype, like.device, Kind.SEQUENCE)
