"""Traces a pass, and generates a straight-line Python function that makes the same calls.

It sees every torch function that makes or changes a tensor. Anything else that touches memory must go through `call`.
Every other value is recorded as a constant, so the function may not look at a tensor's contents, nor calculate
with an address. In a recording, t is a tensor and k a constant:

    def replay(tensors):
        [t0, _, t1] = tensors
        tensors.clear()
        t2 = k0(k1, k2, k3)
        k4(64, 16, t0.data_ptr(), t1.data_ptr(), t2.data_ptr())
        del t0, t1
        return [t2, None]
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, has_torch_function
from torch.utils.weak import WeakIdKeyDictionary

from .. import _compat

Pass = Callable[[list[Any]], list[Any]]  # It takes and returns tensors or None, and may empty its list to free them

_active: ContextVar["_Recorder | None"] = ContextVar("recorder", default=None)


def record(function: Pass, tensors: list[Any]) -> tuple[list[Any], Pass]:
    """Runs the function. Returns its results, and a function that makes the same calls on other tensors."""
    tensors[:] = [tensor if tensor is None else tensor.detach() for tensor in tensors]  # one may be given twice
    recorder = _Recorder(tensors)
    token = _active.set(recorder)
    try:
        with recorder:
            results = function(tensors)
    finally:
        _active.reset(token)
    return results, recorder.finish(results)


def call(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`, which a recording repeats as a whole. Among the arguments may be tensors and addresses."""
    recorder = _active.get()
    if recorder is None:
        return function(*args)
    recorder.write(function, args, {}, None)
    recorder.paused = True
    try:
        return function(*args)
    finally:
        recorder.paused = False


def can_record() -> bool:
    """It cannot while `__torch_function__` is switched off, as it is inside some tensor subclasses."""
    probe = torch.empty(0)
    with _Recorder([]):
        return bool(has_torch_function((probe,)))


class _Address(int):
    """What `data_ptr` returns during a recording."""

    tensor: str


class _Recorder(TorchFunctionMode):
    """It holds on to no tensor, so a run takes no more memory for being recorded."""

    def __init__(self, tensors: Sequence[Tensor | None]) -> None:
        self._names, self._named = WeakIdKeyDictionary(), 0
        self.paused = False
        self._constants: dict[str, Any] = {}
        self._lines = [f"{self._targets(tensors)} = tensors", "tensors.clear()"]

    def __torch_function__(self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if self.paused:
            return result
        if function is Tensor.data_ptr:
            result = _Address(result)
            result.tensor = self._names[args[0]]
        elif function in (Tensor.new_empty, torch.empty_like) and type(result) is Tensor:
            layout = tuple(result.shape), result.stride(), result.dtype
            self.write(_compat.allocator(result.device.type), layout, {}, result)
        elif result is None or _varies(result):
            self.write(function, args, kwargs or {}, result)
        return result

    def write(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
        given = [*map(self._source, args), *(f"{name}={self._source(value)}" for name, value in kwargs.items())]
        line = f"{self._source(function)}({', '.join(given)})"
        self._lines.append(line if result is None else f"{self._targets(result)} = {line}")

    def finish(self, results: Sequence[Any]) -> Pass:
        lines = [*_freeing(self._lines, f"return [{', '.join(map(self._source, results))}]")]
        exec(compile("\n    ".join(["def replay(tensors):", *lines]), "<recording>", "exec"), self._constants)
        replay: Pass = self._constants.pop("replay")
        return replay

    def _targets(self, result: Any) -> str:
        """Names the tensors in a result, as the left side of an assignment."""
        if isinstance(result, tuple | list):
            return f"[{', '.join(map(self._targets, result))}]"
        if not isinstance(result, Tensor):
            return "_"
        name = self._names[result] = f"t{self._named}"
        self._named += 1
        return name

    def _source(self, value: Any) -> str:
        if isinstance(value, Tensor):
            return str(self._names[value])
        if isinstance(value, _Address):
            return f"{value.tensor}.data_ptr()"
        if value is None or type(value) in (bool, int):
            return repr(value)
        if not _varies(value):
            name = f"k{len(self._constants)}"
            self._constants[name] = value
            return name
        items = f"({', '.join(map(self._source, value))},)"
        return items if type(value) is tuple else f"{self._source(getattr(type(value), '_make', type(value)))}({items})"


def _varies(value: Any) -> bool:
    return any(map(_varies, value)) if isinstance(value, tuple | list) else isinstance(value, Tensor | _Address)


def _freeing(lines: Sequence[str], last: str) -> Iterator[str]:
    """Yields the lines and then the last one, and deletes each tensor after the last line that names it."""
    names = [re.findall(r"\bt\d+", line) for line in (*lines, last)]
    ends = {name: index for index, used in enumerate(names) for name in used}
    for index, line in enumerate(lines):
        yield line
        if spent := sorted({name for name in names[index] if ends[name] == index}):
            yield f"del {', '.join(spent)}"
    yield last
