"""A cell's custom `backward` reads its settings in the forward pass, where the loop's reads them later.

So the backward pass raises if they have changed in between.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor

from .. import _compat


def refuse_changes_before_backward(tensors: Sequence[Tensor], results: Sequence[Tensor]) -> None:
    what = "a tensor that was modified in place"
    _require_unchanged(lambda: [*map(_compat.autograd.version, tensors)], what, results)


def refuse_assignments_before_backward(reads: Sequence[Callable[[], Iterable[Any]]], results: Sequence[Tensor]) -> None:
    def settings() -> list[Any]:
        found = (x for read in reads for x in read() if isinstance(x, (int, float, str, Tensor)))
        return [id(x) if isinstance(x, Tensor) else x for x in found]

    _require_unchanged(settings, "a variable that was assigned", results)


def _require_unchanged(observe: Callable[[], list[Any]], what: str, results: Sequence[Tensor]) -> None:
    before = observe()

    def check(gradients: Any) -> None:
        if observe() != before:
            raise RuntimeError(
                f"scan: the backward of an autograd.Function in the cell reads {what} after the forward pass. "
                'Change it before, or pass engine="torch".'
            )

    for node in {result.grad_fn for result in results} if before else ():
        if node is not None:
            node.register_prehook(check)
