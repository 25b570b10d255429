"""Calls creators that were written for fastrnns: they take the sizes as keywords, and make their own tensors."""

import inspect
from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any

import torch

from fastrnn_bench.errors import InputError
from fastrnn_bench.models.definition import ModelDef, Unsupported
from fastrnn_bench.models.problem import Problem

_KEYWORDS = ("seqLength", "numLayers", "inputSize", "hiddenSize", "miniBatch", "device", "seed")


def adapted(name: str, create: Callable[..., Any]) -> Callable[..., ModelDef]:
    """The creator as one that takes `problem`."""
    try:
        inspect.signature(create).bind(**dict.fromkeys(_accepted(create)))
    except TypeError as error:
        raise InputError(
            f"the creator of {name!r} must take an argument named 'problem', or need only fastrnns's keywords "
            f"({', '.join(_KEYWORDS)}), but it is {error}"
        ) from None
    return update_wrapper(partial(_call, create), create, assigned=["__doc__"], updated=[])


def _call(create: Callable[..., Any], problem: Problem) -> Any:
    accepted = _accepted(create)
    if problem.dtype != torch.float32:
        raise Unsupported(f"a creator written for fastrnns cannot be asked for {problem.dtype}")
    if problem.bidirectional:
        raise Unsupported("a creator written for fastrnns cannot be asked for two directions")
    if problem.proj_size:
        raise Unsupported("a creator written for fastrnns cannot be asked for a projection")
    if problem.layers > 1 and "numLayers" not in accepted:
        raise Unsupported("its creator does not take numLayers")
    sizes = problem.seq_len, problem.layers, problem.input_size, problem.hidden_size, problem.batch
    # Such creators compare the device with "cuda". A worker has made its GPU the current one.
    values = dict(zip(_KEYWORDS, (*sizes, problem.device.type, problem.seed), strict=True))
    definition = create(**{keyword: values[keyword] for keyword in accepted})
    # The creator may return fastrnns's own ModelDef, which has the same fields.
    return ModelDef(*definition) if getattr(definition, "_fields", None) == ModelDef._fields else definition


def _accepted(create: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(create).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return [keyword for keyword in _KEYWORDS if takes_any or keyword in parameters]
