"""Keeps a result that the loss does not use out of the gradient, where it could do harm.

Autograd skips such a result. The kernels give it a gradient of zero, which is the same unless a slope on its way is
infinite, as that of a logged entropy may be: zero times infinity is NaN.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from .. import ir
from ..ir import Node

UNBOUNDED_SLOPES = ("div", "exp", "expm1", "log", "log1p", "pow", "rsqrt", "sqrt")


def detach_unused(step: ir.Step, used: Sequence[bool]) -> ir.Step | None:
    """The step with its unused results detached, or None if it needs no change. `used` covers outputs, then states."""
    results = [*step.outputs, *step.new_states]
    live = _reached(step, [result for result, is_used in zip(results, used, strict=True) if is_used])
    if not any(map(_has_unbounded_slope, _reached(step, results) - live)):
        return None

    def detached(nodes: Sequence[Node]) -> tuple[Node, ...]:
        return tuple(node if node in live else Node("detach", (node,), None, node.width) for node in nodes)

    return replace(step, outputs=detached(step.outputs), new_states=detached(step.new_states))


def _reached(step: ir.Step, results: Iterable[Node]) -> set[Node]:
    """The nodes to which a gradient flows from the results, in this step or in earlier ones."""
    found, stack = set(), list(results)
    while stack:
        node = stack.pop()
        if node not in found and node.op != "detach" and not node.is_bool:
            found.add(node)
            stack += [step.new_states[node.attr]] if node.op == "state" else node.args[node.op == "custom" :]
    return found


def _has_unbounded_slope(node: Node) -> bool:
    return node.op in UNBOUNDED_SLOPES and not (node.op == "div" and node.args[1].op == "constant")
