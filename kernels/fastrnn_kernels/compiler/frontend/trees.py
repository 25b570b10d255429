"""Tensors nested in tuples, lists and dicts. torch.compile can trace all of this."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor


def leaves(tree: Any) -> list[Any]:
    """A dict's leaves come in the dict's own order."""
    if isinstance(tree, dict):
        return leaves(list(tree.values()))
    if isinstance(tree, (tuple, list)):
        return [leaf for branch in tree for leaf in leaves(branch)]
    return [tree]


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, dict):
        return {key: map_leaves(function, branch) for key, branch in tree.items()}
    if isinstance(tree, (tuple, list)):
        branches = [map_leaves(function, branch) for branch in tree]
        return type(tree)(*branches) if hasattr(tree, "_fields") else type(tree)(branches)
    return function(tree)


def with_leaves(tree: Any, new_leaves: Iterable[Any]) -> Any:
    remaining = iter(new_leaves)
    return map_leaves(lambda _: next(remaining), tree)


def nesting_of(tree: Any) -> Any:
    """The tree with None for each leaf."""
    return map_leaves(lambda _: None, tree)


def in_order_of(model: Any, tree: Any) -> list[Any] | None:
    """The tree's tensors in the order of the model's, or None if they are nested differently. Lists count as tuples."""
    if isinstance(model, dict):
        if not isinstance(tree, dict) or set(tree) != set(model):
            return None
        return in_order_of(list(model.values()), [tree[key] for key in model])
    if not isinstance(model, (tuple, list)):
        return [tree] if isinstance(tree, Tensor) else None
    if not isinstance(tree, (tuple, list)) or len(tree) != len(model):
        return None
    found = []
    for model_branch, branch in zip(model, tree, strict=True):
        branch_leaves = in_order_of(model_branch, branch)
        if branch_leaves is None:
            return None
        found += branch_leaves
    return found


def split_result(result: Any, state: Any) -> tuple[Any, list[Any]]:
    """A cell's output, and the leaves of its new state. The result is a new state, or else (output, new state)."""
    new_state = in_order_of(state, result)
    if new_state is not None:
        return new_state[0], new_state
    if isinstance(result, (tuple, list)) and len(result) == 2:
        new_state = in_order_of(state, result[1])
        if new_state is not None and all(isinstance(leaf, Tensor) for leaf in leaves(result[0])):
            return result[0], new_state
    raise TypeError(
        f"a cell must return tensors, as its new state or as (output, new state), but for the state "
        f"{_as_text(map_leaves(lambda _: 'Tensor', state))} it returned {outline(result)}"
    )


def outline(tree: Any) -> str:
    return _as_text(map_leaves(lambda leaf: "Tensor" if isinstance(leaf, Tensor) else type(leaf).__name__, tree))


def _as_text(names: Any) -> str:
    return str(names).replace("'", "")
