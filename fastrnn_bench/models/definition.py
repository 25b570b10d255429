"""`ModelDef`, which is what a creator returns."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor


class ModelDef(NamedTuple):
    """A model that is ready to run. One training iteration is::

        result = forward(*inputs)
        args = backward_setup(result)  # never timed; with None, args = result
        backward(*args)                # with None, the model has no backward pass

    `params` are the tensors that receive the gradients of `Problem.weights`, in that order.
    """

    inputs: Sequence[Any]
    params: Iterable[Tensor]
    forward: Callable[..., Any]
    backward_setup: Callable[[Any], Sequence[Any]] | None
    backward: Callable[..., Any] | None


class Unsupported(Exception):
    """Raised by a creator that does not support the problem it was given. Its rows are skipped, with the message."""


NO_PROJECTION = "does not support --proj-size"
