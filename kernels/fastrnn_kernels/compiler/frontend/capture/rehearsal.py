"""Runs a step on tensors without data, to learn the shapes that it gives. Nothing is computed, changed or drawn."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .... import _compat
from .. import trees
from ..aten.replay import isolated_autograd
from ..attributes import holders_of, restoring
from ..refusal import Refusal, summary
from .layers import SUBSTITUTES


@contextmanager
def rehearsed(cell: Callable[..., Any], nesting: Any, tensors: list[Tensor]) -> Iterator[tuple[Any, list[Tensor]]]:
    """Yields zeros like the step's output and new states. Within the block, the cell's attributes hold such zeros too.

    Dynamo must have found that the cell has no other side effects.
    """
    fake_mode: Any = _compat.dynamo.fake_tensors()[0]
    zeros = functools.cache(lambda x: torch.zeros(x.shape, dtype=x.dtype, device=x.device))  # one for each tensor

    def real(x: Any) -> Any:
        return zeros(x) if isinstance(x, Tensor) and not _is_real(x) else x

    with _compat.dynamo.compile_lock(), restoring(holders_of(cell)) as tables:
        try:
            with (
                isolated_autograd(False),
                _compat.dynamo.without_validation(),
                _compat.modules.capturing_a_step(),
                mock.patch.object(torch.nn.RNNBase, "flatten_parameters", lambda self: None),  # which reads addresses
                _WithoutData(fake_mode),
                fake_mode,
            ):
                given = [torch.empty(x.shape, dtype=x.dtype, device=x.device) for x in tensors]
                results = trees.call_cell(cell, nesting, given)
        except Exception as error:  # Code that Dynamo has not entered may do anything with a tensor that has no data.
            raise Refusal(f"the cell raises {summary(error)} on tensors without data") from error
        for table in tables:
            for key in [key for key, x in table.items() if real(x) is not x]:
                table[key] = real(table[key])
        yield trees.map_leaves(real, results)


class _WithoutData(TorchFunctionMode):
    """By itself, the fake mode would carry out `buffer.add_(1)`."""

    def __init__(self, fake_mode: Any) -> None:
        super().__init__()
        self._fake = lambda x: fake_mode.from_tensor(x) if _is_real(x) else x

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = trees.map_leaves(self._fake, (args, kwargs))
        return SUBSTITUTES.get(function, function)(*args, **kwargs or {})


def _is_real(x: Any) -> bool:
    return isinstance(x, Tensor) and not hasattr(x, "fake_mode")
