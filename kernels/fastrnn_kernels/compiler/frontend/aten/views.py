"""ATen's views, each as a way to read a tensor's value from its base's, and to write a new value back."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..refusal import Refusal
from . import graph
from .graph import Value

RESHAPES = ("view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze", "alias")
SPLITS = ("split", "split_with_sizes", "unsafe_split", "unsafe_split_with_sizes")
UNSEEN_CHANGE = "the cell changes a tensor in place where autograd does not see it"


class View(NamedTuple):
    read: Callable[[Value], Value]
    write: Callable[[Value, Value], Value]  # from the base's value and the view's new value, the base's new value


def views_of(name: str, given: dict[str, Any], results: Sequence[Tensor]) -> list[View] | None:
    """One view for each result of the operator, or None if it is not one of the views that are known here."""
    if (name in RESHAPES and "dtype" not in given) or name == "expand":
        read = partial(graph.expand if name == "expand" else graph.reshape, shape=results[0].shape)
        return [View(read, _write_whole)]
    if name == "detach":
        return [DETACHED]
    if name == "diagonal":
        return [_diagonal(results[0].shape, given["offset"], given["dim1"], given["dim2"])]
    if name == "as_strided" and _is_main_diagonal(results[0], given["self"]):  # as `fill_diagonal_` takes it
        return [_diagonal(results[0].shape, 0, 0, 1)]
    if name not in ("t", "transpose", "permute", "slice", "select", "unbind", *SPLITS):
        return None
    rank = given["self"].dim()
    if name in ("t", "transpose", "permute"):
        return [_permuted(_permutation(given, rank))]
    dim = given["dim"] % rank
    size = given["self"].shape[dim]
    if name == "slice":
        start = slice(given["start"], None).indices(size)[0]
        return [_sliced(dim, start, results[0].shape[dim], given["step"], results[0].shape)]
    if name in SPLITS:
        lengths = [result.shape[dim] for result in results]
        return [_sliced(dim, sum(lengths[:i]), lengths[i], 1, result.shape) for i, result in enumerate(results)]
    starts = [given["index"] % size] if name == "select" else range(size)
    return [_sliced(dim, start, 1, 1, results[0].shape) for start in starts]


def _permutation(given: dict[str, Any], rank: int) -> list[int]:
    if "dims" in given:
        return [dim % rank for dim in given["dims"]]
    dims = list(range(rank))
    if rank > 1:
        first, second = given.get("dim0", 0), given.get("dim1", 1)
        dims[first], dims[second] = dims[second], dims[first]
    return dims


def _permuted(dims: list[int]) -> View:
    inverse = [dims.index(dim) for dim in range(len(dims))]
    return View(lambda base: graph.permute(base, dims), lambda base, new: graph.permute(new, inverse))


def _sliced(dim: int, start: int, length: int, step: int, shape: Sequence[int]) -> View:
    def write(base: Value, new: Value) -> Value:
        if step != 1:
            raise Refusal("the cell writes into a slice that has a step")
        before = graph.narrow(base, dim, 0, start)
        after = graph.narrow(base, dim, start + length, base.shape[dim] - start - length)
        middle = graph.reshape(new, (*base.shape[:dim], length, *base.shape[dim + 1 :]))
        return graph.cat([before, middle, after], dim)

    return View(lambda base: graph.reshape(graph.narrow(base, dim, start, length, step), shape), write)


def _diagonal(shape: Sequence[int], *place: int) -> View:
    return View(
        lambda base: graph.derive(torch.ops.aten.diagonal.default, (base, *place), shape),
        lambda base, new: graph.derive(torch.ops.aten.diagonal_scatter.default, (base, new, *place), base.shape),
    )


def _is_main_diagonal(view: Tensor, base: Tensor) -> bool:
    diagonal = (min(base.shape, default=0),), (sum(base.stride()),), base.storage_offset()
    return base.dim() == 2 and (view.shape, view.stride(), view.storage_offset()) == diagonal


def _write_whole(base: Value, new: Value) -> Value:
    if new.numel != base.numel:
        raise Refusal("the cell writes into an expanded tensor")
    return graph.reshape(new, base.shape)


def _write_detached(base: Value, new: Value) -> Value:
    if base.differentiable:
        raise Refusal(UNSEEN_CHANGE)
    return graph.detach(new)


DETACHED = View(graph.detach, _write_detached)
