"""Walks, casts and copies the tensors in users' modules and nested arguments."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.overrides import TorchFunctionMode

from fastrnn_bench.models.definition import Unsupported

Value = TypeVar("Value")


def tensors_in(value: Any) -> Iterator[Tensor]:
    """The tensors in nested tuples, lists, mappings and dataclasses."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping):
        yield from tensors_in(list(value.values()))
    elif dataclasses.is_dataclass(value):
        yield from tensors_in([getattr(value, field.name) for field in dataclasses.fields(value)])
    elif isinstance(value, tuple | list):
        for item in value:
            yield from tensors_in(item)


def named_tensors(value: Any, name: str) -> dict[str, Tensor]:
    """The tensors in nested tuples, lists and dicts, by names such as "state[0]". A dict's order does not matter."""
    if isinstance(value, Mapping):
        items = sorted(value.items(), key=lambda item: str(item[0]))
    elif isinstance(value, tuple | list):
        items = list(enumerate(value))
    else:
        return {name: value} if isinstance(value, Tensor) else {}
    return {path: tensor for key, item in items for path, tensor in named_tensors(item, f"{name}[{key}]").items()}


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """The same nesting, with `function` applied to each tensor."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, PackedSequence):  # its batch sizes must stay on the CPU
        data, _, *orders = map_tensors(function, tuple(value))
        return PackedSequence(data, value.batch_sizes, *orders)
    if isinstance(value, tuple | list):
        return _sequence_like(value, [map_tensors(function, item) for item in value])
    if isinstance(value, Mapping):
        mapped: Any = copy.copy(value)
        mapped.update({key: map_tensors(function, item) for key, item in value.items()})
        return mapped
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value) if field.init]
        return dataclasses.replace(value, **{name: map_tensors(function, getattr(value, name)) for name in names})
    return value


def unstack(value: Any) -> Sequence[Any]:
    """The steps of nested tensors [T, ...]."""
    if isinstance(value, Tensor):
        return value.unbind()
    if isinstance(value, Mapping):
        return [dict(zip(value, step, strict=True)) for step in unstack(list(value.values()))]
    return [_sequence_like(value, step) for step in zip(*map(unstack, value), strict=True)]


def stack(steps: Sequence[Any]) -> Any:
    """The inverse of `unstack`."""
    first = steps[0]
    if isinstance(first, Mapping):
        return {key: stack([step[key] for step in steps]) for key in first}
    if isinstance(first, tuple | list):
        return _sequence_like(first, [stack(items) for items in zip(*steps, strict=True)])
    return None if first is None else torch.stack(list(steps))


def cast(tensor: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A new leaf on the device, in the precision of `dtype`. Integers and booleans keep their type."""
    if tensor.is_complex():
        if dtype.itemsize < 4:
            raise Unsupported("torch has too few complex operators in 16 bits")
        dtype = dtype.to_complex()
    elif not tensor.is_floating_point():
        dtype = tensor.dtype
    return tensor.detach().to(device, dtype, copy=True).requires_grad_(tensor.requires_grad)


def as_fp64(tensor: Tensor) -> Tensor:
    tensor = tensor.to_dense() if tensor.is_sparse else tensor
    return (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).double()


def cast_module(module: nn.Module, dtype: torch.dtype, device: torch.device) -> nn.Module:
    """`module.to`, which would drop the imaginary part of a complex tensor."""
    for tensor in (*module.to(device).parameters(), *module.buffers()):
        tensor.data = cast(tensor.data, dtype, device)
    return module


def leaf_copy(value: Value, shared: Sequence[Any] = ()) -> Value:
    """A deep copy, in which every tensor is a new leaf without a gradient. The `shared` objects are not copied."""
    with _CopyAsLeaves():
        return copy.deepcopy(value, {id(item): item for item in shared})


class _CopyAsLeaves(TorchFunctionMode):
    """torch refuses to copy a tensor that has a history, and copies the whole storage of a view."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is Tensor.__deepcopy__:
            return args[0].detach().clone().requires_grad_(args[0].requires_grad)
        return func(*args, **(kwargs or {}))


def _sequence_like(example: Any, items: Sequence[Any]) -> Any:
    return type(example)(*items) if hasattr(example, "_fields") else type(example)(items)
