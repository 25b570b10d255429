"""Tensors nested in the containers of torch's pytree, or in any subclass of tuple, list or dict. Dynamo traces this.

pytree's own functions take a subclass for a leaf, and cost several times as much, so only its registry is used.
None counts as a container without branches.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from types import NoneType
from typing import Any

from torch import Tensor

from ..._compat.dynamo import PYTREE_NODES, attributes_of

Nesting = Any  # None for a leaf, or (the container's type, what it holds besides its branches, their nestings)
NO_INPUT: Nesting = NoneType, None, [None]  # None, in place of a leaf that only counts the steps


def _is_leaf(tree: Any) -> bool:
    return type(tree) is Tensor or not (isinstance(tree, (tuple, list, dict, NoneType)) or type(tree) in PYTREE_NODES)


def _take_apart(tree: Any) -> tuple[Iterable[Any], Any]:
    """A container's branches, and its context."""
    kind = type(tree)
    if kind is tuple or kind is list or (isinstance(tree, tuple) and hasattr(tree, "_fields")):
        return tree, None
    if tree is None:
        return (), None
    if kind in PYTREE_NODES:
        return PYTREE_NODES[kind].flatten_fn(tree)
    keys, attributes = list(tree) if isinstance(tree, dict) else [], attributes_of(tree)
    mirrors = [name for name in attributes if name in keys]  # attributes that repeat an item
    others = {name: value for name, value in attributes.items() if name not in keys}
    return tree.values() if isinstance(tree, dict) else tree, (keys, mirrors, others, attributes is tree)


def _put_together(kind: Any, context: Any, branches: list[Any]) -> Any:
    if kind is tuple or kind is list:
        return kind(branches)
    if kind is NoneType:
        return None
    if kind in PYTREE_NODES:
        return PYTREE_NODES[kind].unflatten_fn(branches, context)
    if context is None:  # a named tuple
        return kind(*branches)
    keys, mirrors, attributes, is_own_dict = context
    tree = kind.__new__(kind) if issubclass(kind, dict) else kind(branches)  # a dict's constructor may take anything
    if is_own_dict:
        tree.__dict__ = tree
    for name, value in attributes.items():
        object.__setattr__(tree, name, value)
    for key, branch in zip(keys, branches, strict=False):
        tree[key] = branch
    for name in mirrors:
        object.__setattr__(tree, name, tree[name])
    return tree


def leaves(tree: Any) -> list[Any]:
    """A dict's leaves come in the dict's own order."""
    if type(tree) is Tensor:  # the common case, without a call
        return [tree]
    return [tree] if _is_leaf(tree) else [leaf for branch in _take_apart(tree)[0] for leaf in leaves(branch)]


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    if _is_leaf(tree):
        return function(tree)
    branches, context = _take_apart(tree)
    return _put_together(type(tree), context, [map_leaves(function, branch) for branch in branches])


def with_leaves(tree: Any, new_leaves: Iterable[Any]) -> Any:
    remaining = iter(new_leaves)
    return map_leaves(lambda _: next(remaining), tree)


def nesting_of(tree: Any) -> Nesting:
    if type(tree) is Tensor or _is_leaf(tree):
        return None
    branches, context = _take_apart(tree)
    return type(tree), context, [nesting_of(branch) for branch in branches]


def nest(nesting: Nesting, remaining: Iterator[Any]) -> Any:
    """The tree with that nesting and the next leaves."""
    if nesting is None:
        return next(remaining)
    return _put_together(nesting[0], nesting[1], [nest(branch, remaining) for branch in nesting[2]])


def _in_order_of(model: Any, tree: Any) -> list[Any] | None:
    """The tree's tensors in the order of the model's, or None if they are nested differently. Lists count as tuples."""
    if _is_leaf(model) or _is_leaf(tree):
        return [tree] if _is_leaf(model) and isinstance(tree, Tensor) else None
    (models, context), (branches, given) = _take_apart(model), _take_apart(tree)
    are_sequences = isinstance(model, (tuple, list)) and isinstance(tree, (tuple, list))
    if isinstance(model, dict) and isinstance(tree, dict) and set(tree) == set(model):
        branches = [tree[key] for key in model]
    elif not are_sequences and (type(tree) is not type(model) or given != context):
        return None
    if type(tree) is type(model) and type(model) not in PYTREE_NODES and context and given[2] != context[2]:
        return None
    found = [_in_order_of(*pair) for pair in zip(models, branches, strict=False)]
    if len(list(models)) != len(list(branches)) or any(part is None for part in found):
        return None
    return [leaf for part in found for leaf in part or ()]


def _with_keys_ordered(model: Any, tree: Any) -> Any:
    """The tree, with each dict's keys in the order that they have in the model."""
    if type(tree) is dict or type(tree) is OrderedDict:
        return type(tree)({key: _with_keys_ordered(model[key], tree[key]) for key in model})
    if _is_leaf(tree) or isinstance(tree, dict):
        return tree
    (branches, context), models = _take_apart(tree), _take_apart(model)[0]
    return _put_together(
        type(tree), context, [_with_keys_ordered(*pair) for pair in zip(models, branches, strict=True)]
    )


def call_cell(cell: Callable[..., Any], nesting: Nesting, tensors: list[Any]) -> tuple[Any, list[Any]]:
    """One step on the leaves of (input, state). Returns the output, and the leaves of the new state."""
    return take_step(cell, nesting, tensors, None)[:2]


def take_step(
    cell: Callable[..., Any], nesting: Nesting, tensors: list[Any], returned: Any
) -> tuple[Any, list[Any], Any]:
    """Also gives the state as the cell has returned it. The next step takes that as `returned`, for its keys' order."""
    x, state = nest(nesting, iter(tensors))
    if state is None:
        output = cell(x)
        if all(isinstance(leaf, Tensor) for leaf in leaves(output)):
            return output, [], None
        raise TypeError(f"a cell without a state must return tensors or None, but it returned {outline(output)}")
    result = cell(x, state if returned is None else _with_keys_ordered(returned, state))
    state = nest(nesting, iter(tensors))[1]  # the cell may have changed its own
    new_state = _in_order_of(state, result)
    if new_state is not None:
        return new_state[0], new_state, result
    if isinstance(result, (tuple, list)) and len(result) == 2:
        new_state = _in_order_of(state, result[1])
        if new_state is not None and all(isinstance(leaf, Tensor) for leaf in leaves(result[0])):
            return result[0], new_state, result[1]
    raise TypeError(
        f"a cell must return tensors, as its new state or as (output, new state), and may change only a state's "
        f"tensors, but for the state {outline(state)} it returned {outline(result)}"
    )


def outline(tree: Any) -> str:
    if tree is None:
        return "None"
    if _is_leaf(tree):
        return "Tensor" if isinstance(tree, Tensor) else type(tree).__name__
    if isinstance(tree, dict):
        return "{" + ", ".join(f"{key}: {outline(branch)}" for key, branch in tree.items()) + "}"
    text = ", ".join(outline(branch) for branch in _take_apart(tree)[0])
    return f"[{text}]" if isinstance(tree, list) else f"({text})"
