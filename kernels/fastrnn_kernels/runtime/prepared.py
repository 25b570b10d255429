"""Prepares a pass once, as a list of calls, and runs that list for any tensors and any sequence length.

Choosing a pass's buffers, GEMMs and launches costs the host more than making them does. So the function that chooses
runs once, and adds the calls to a `PassBuilder`. It gets its settings, and a `Ref` in place of each tensor and of T. It
therefore cannot depend on a tensor's contents, on an address or on T, and the prepared pass holds none of them.

    def build_doubling(builder, width):
        (x,) = builder.inputs
        y = builder.sequence(1, width, torch.float32)    # [T, 1, width]
        builder.call(Tensor.copy_, y, x)
        builder.call(Tensor.add_, y, x)
        return [y]

    (y,) = run(build_doubling, (width,), [x], T)

A run lets go of each tensor after the last call that takes it.
"""

import functools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from operator import itemgetter, mul
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _compat

MAX_PREPARED = 4096  # passes, of some 10 KiB for each layer and direction


class Ref:
    """Stands for a tensor or a number that exists only while the pass runs. It is an index into the run's values."""

    __slots__ = ("index",)

    def __init__(self, index: int) -> None:
        self.index = index


class Part(NamedTuple):
    """`whole.narrow(axis, start, length)`. A launch takes only its address, which saves the host making the view."""

    whole: Ref
    axis: int
    start: int
    length: int
    offset: int  # in bytes, from the start of the whole

    def view(self, whole: Tensor) -> Tensor:
        return whole.narrow(self.axis, self.start, self.length)


Refs = Sequence[Ref | Part | None]
Build = Callable[..., Sequence[Any]]  # takes a builder and the settings, and returns the results

# A function, what takes its arguments from the values, where its result goes, and the values to drop afterwards.
_Call = tuple[Callable[..., Any], Callable[[list[Any]], Sequence[Any]], int | slice, list[int]]


def run(build: Build, settings: tuple[Hashable, ...], tensors: list[Any], T: int) -> list[Any]:
    """Runs the pass that `build(builder, *settings)` describes, on the tensors' device.

    The tensors are contiguous, or None. The list is empty afterwards, so that the pass can free them early.
    """
    present = tuple([tensor is not None for tensor in tensors])
    device = tensors[present.index(True)].get_device()
    if device >= 0 and device != _compat.cuda.current_device():
        with torch.cuda.device(device):
            return run(build, settings, tensors, T)
    return prepare(build, settings, present, device, torch.are_deterministic_algorithms_enabled()).run(tensors, T)


@functools.lru_cache(maxsize=MAX_PREPARED)
def prepare(
    build: Build, settings: tuple[Hashable, ...], present: tuple[bool, ...], device: int, deterministic: bool
) -> "PreparedPass":
    builder = PassBuilder(present, device, deterministic)
    return builder.finish(build(builder, *settings))


class PreparedPass:
    """Each run has a list of values of its own, so any number of threads can share the pass."""

    def __init__(self, calls: Sequence[_Call], constants: Sequence[Any], results: Sequence[int]) -> None:
        self._calls, self._constants, self._results = calls, constants, results

    def run(self, tensors: list[Any], T: int) -> list[Any]:
        values = [*tensors, T, *self._constants]
        tensors.clear()
        _make_calls(self._calls, values)
        return [values[index] for index in self._results]


class PassBuilder:
    """Collects the calls of a pass. Nothing is allocated or launched before the pass runs."""

    def __init__(self, present: Sequence[bool], device: int, deterministic: bool) -> None:
        self.inputs: list[Any] = [Ref(index) if is_given else None for index, is_given in enumerate(present)]
        self.T = Ref(len(present))
        self.device = device  # the GPU's index, or -1 for the CPU
        # In deterministic mode, the dispatcher fills new tensors with NaN.
        self._allocate = _compat.cuda.allocator(device, may_skip_dispatcher=not deterministic)
        self._values: list[Any] = [None] * (len(present) + 1)  # the constants, with None in the place of each Ref
        self._calls: list[_Call] = []
        self._made: dict[Hashable, Ref] = {}
        self._dropped_after: dict[int, list[int]] = {}  # for each Ref, that list in the last call that uses it
        self._loop_dropped: list[int] | None = None

    def call(self, function: Callable[..., Any], *args: Any) -> Ref:
        """Adds `function(*args)`, and returns its result. An argument that is no `Ref` or `Part` is a constant."""
        result = self._new_ref()
        self._add(function, args, result.index, [result])
        return result

    def call_once(self, function: Callable[..., Any], *args: Hashable) -> Ref:
        """Likewise, unless the pass has already made this very call."""
        if (function, args) not in self._made:
            self._made[function, args] = self.call(function, *args)
        return self._made[function, args]

    def call_and_unpack(self, count: int, function: Callable[..., Any], *args: Any) -> list[Ref]:
        """Likewise for a function that returns exactly `count` values."""
        results = [self._new_ref() for _ in range(count)]
        self._add(function, args, slice(results[0].index, results[-1].index + 1), results)
        return results

    @contextmanager
    def each_step(self) -> Iterator[Ref]:
        """The calls that are added within this block run T times. It yields the number of the step, from 0."""
        outer, step, dropped = self._calls, self._new_ref(), list[int]()
        self._calls, self._loop_dropped = [], dropped
        yield step
        loop = functools.partial(_repeat, self._calls, self.T.index, step.index)
        self._calls, self._loop_dropped = outer, None
        outer.append((loop, lambda values: (values,), step.index, dropped))

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Ref:
        strides = tuple([math.prod(shape[axis + 1 :]) for axis in range(len(shape))])
        return self.call(functools.partial(self._allocate, shape, strides, dtype))

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Ref:
        return self.call(Tensor.zero_, self.empty(shape, dtype))

    def sequence(self, B: int, width: int, dtype: torch.dtype) -> Ref:
        """An empty tensor [T, B, width]."""
        allocate, strides = self._allocate, (B * width, width, 1)
        return self.call(lambda T: allocate((T, B, width), strides, dtype), self.T)

    def rows(self, B: int) -> Ref:
        """T * B"""
        return self.call_once(mul, self.T, B)

    def finish(self, results: Sequence[Ref | None]) -> PreparedPass:
        returned = self._indices(results, [])  # no call has this list, so no call drops them
        for ref in self.inputs:
            if ref is not None and self._calls:
                self._dropped_after.setdefault(ref.index, self._calls[0][-1])
        self._dropped_after.pop(self.T.index, None)  # a loop reads it without naming it
        for index, dropped in self._dropped_after.items():
            dropped.append(index)
        return PreparedPass(self._calls, self._values[self.T.index + 1 :], returned)

    def _new_ref(self) -> Ref:
        self._values.append(None)
        return Ref(len(self._values) - 1)

    def _add(self, function: Any, args: Sequence[Any], target: int | slice, results: Sequence[Ref]) -> None:
        args = [self.call(arg.view, arg.whole) if type(arg) is Part else arg for arg in args]
        dropped: list[int] = []
        # The next step of a loop needs the same values again, so they are dropped after the whole loop.
        owner = dropped if self._loop_dropped is None else self._loop_dropped
        for ref in results:
            self._dropped_after[ref.index] = owner
        self._calls.append((function, items_at(self._indices(args, owner)), target, dropped))

    def _indices(self, args: Sequence[Any], dropped: list[int]) -> list[int]:
        """Where the arguments lie among the values. Until a later call takes them, the Refs belong in `dropped`."""
        indices = []
        for arg in args:
            if type(arg) is Ref:
                indices.append(arg.index)
                self._dropped_after[arg.index] = dropped
            else:
                indices.append(len(self._values))
                self._values.append(arg)
        return indices


def items_at(indices: Sequence[int]) -> Callable[[Sequence[Any]], Any]:
    """`itemgetter`, except that its result is a sequence even for one index or none."""
    if len(indices) > 1:
        return itemgetter(*indices)
    return itemgetter(slice(indices[0], indices[0] + 1) if indices else slice(0))


def _make_calls(calls: Sequence[_Call], values: list[Any]) -> None:
    for function, arguments, target, dropped in calls:
        values[target] = function(*arguments(values))
        for index in dropped:
            values[index] = None


def _repeat(calls: Sequence[_Call], count: int, step: int, values: list[Any]) -> None:
    """`count` and `step` are indices into the values."""
    for number in range(values[count]):
        values[step] = number
        _make_calls(calls, values)
