"""Prepares a pass once, as a function that only makes calls, and runs that for any tensors and any sequence length.

Choosing a pass's buffers, GEMMs and launches costs the host more than making them does. So the function that chooses
runs once, and adds the calls to a `PassBuilder`. It gets its settings, and a `Ref` in place of each tensor and of T. It
therefore cannot depend on a tensor's contents, on an address or on T, and the prepared pass holds none of them.

    def build_doubling(builder, width):
        (x,) = builder.inputs
        y = builder.empty((builder.T, width), torch.float32)
        builder.call(Tensor.copy_, y, x)
        builder.call(Tensor.add_, y, x)
        return [y]

    (y,) = run(build_doubling, (width,), [x], T)

A run lets go of each tensor after the last call that takes it.
"""

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from operator import is_not, mul
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _compat

MAX_PREPARED = 4096  # passes, of some 10 KiB for each layer and direction


class Ref:
    """Stands for a tensor or a number that exists only while the pass runs. It is a variable of the pass's function."""

    __slots__ = ("dtype", "name")

    def __init__(self, name: str) -> None:
        self.name = name
        self.dtype: torch.dtype | None = None  # that a tensor is expected to have, so that kernels can compile ahead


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
PreparedPass = Callable[[list[Any], int], list[Any]]  # takes the tensors and T. Any number of threads can share it


class _Line(NamedTuple):
    code: str
    dropped: list[Ref]  # afterwards
    is_in_loop: bool


def run(build: Build, settings: tuple[Hashable, ...], tensors: list[Any], T: int) -> list[Any]:
    """Runs the pass that `build(builder, *settings)` describes, on the tensors' device.

    The tensors are contiguous, or None. The list is empty afterwards, so that the pass can free them early.
    """
    present = tuple(map(is_not, tensors, itertools.repeat(None)))
    device = tensors[present.index(True)].get_device()
    if device >= 0 and device != _compat.cuda.current_device():
        with torch.cuda.device(device):
            return run(build, settings, tensors, T)
    return prepare(build, settings, present, device, torch.are_deterministic_algorithms_enabled())(tensors, T)


@functools.lru_cache(maxsize=MAX_PREPARED)
def prepare(
    build: Build, settings: tuple[Hashable, ...], present: tuple[bool, ...], device: int, deterministic: bool
) -> PreparedPass:
    builder = PassBuilder(present, device, deterministic)
    return builder.finish(build(builder, *settings))


class PassBuilder:
    """Writes the source of a pass's function. Nothing is allocated or launched before the pass runs."""

    def __init__(self, present: Sequence[bool], device: int, deterministic: bool) -> None:
        self._names = (f"v{number}" for number in itertools.count())
        self._constants: dict[str, Any] = {}
        self._lines: list[_Line] = []
        self._made: dict[Hashable, Ref] = {}
        self._dropped_after: dict[Ref, list[Ref]] = {}  # for each Ref, that list in the last line that uses it
        self._loop_dropped: list[Ref] | None = None
        self._joined: tuple[Callable[..., None], list[Any]] | None = None
        self.inputs: list[Any] = [self._new_ref() if is_given else None for is_given in present]
        self.T = Ref("T")
        self.warm_ups: list[Callable[[], None]] = []  # each compiles the kernel of a launch
        self.device = device  # the GPU's index, or -1 for the CPU
        # In deterministic mode, the dispatcher fills new tensors with NaN.
        self._allocate = _compat.cuda.allocator(device, may_skip_dispatcher=not deterministic)
        names = ", ".join(ref.name if ref else "_" for ref in self.inputs)
        self._add(f"[{names}] = tensors; tensors.clear()", list(filter(None, self.inputs)))

    def call(self, function: Callable[..., Any], *args: Any) -> Ref:
        """Adds `function(*args)`, and returns its result.

        An argument is a `Ref`, a `Part`, a plain tuple that holds those at any depth, or else a constant.
        """
        result = self._new_ref()
        self._add_call(result.name, function, args, [result])
        return result

    def call_once(self, function: Callable[..., Any], *args: Hashable) -> Ref:
        """Likewise, unless the pass has already made this very call."""
        if (function, args) not in self._made:
            self._made[function, args] = self.call(function, *args)
        return self._made[function, args]

    def call_and_unpack(self, count: int, function: Callable[..., Any], *args: Any) -> list[Ref]:
        """Likewise for a function that returns exactly `count` values."""
        results = [self._new_ref() for _ in range(count)]
        self._add_call(f"[{', '.join(ref.name for ref in results)}]", function, args, results)
        return results

    def join(self, add_all: Callable[..., None], item: Any) -> None:
        """Has `add_all(builder, items)` add this item and the next ones, as long as only allocations come between them.

        It takes an item only if `item.may_join(earlier)` for each earlier one.
        """
        if self._joined and self._joined[0] is add_all and all(map(item.may_join, self._joined[1])):
            self._joined[1].append(item)
        else:
            self._add_joined()
            self._joined = add_all, [item]

    @contextmanager
    def each_step(self) -> Iterator[Ref]:
        """The calls that are added within this block run T times. It yields the number of the step, from 0."""
        step, dropped = self._new_ref(), list[Ref]()
        self._add(f"for {step.name} in range(T):", [])
        self._loop_dropped = dropped
        yield step
        self._add_joined()
        self._loop_dropped = None
        self._lines.append(_Line("pass", dropped, is_in_loop=False))

    def empty(self, shape: tuple[Ref | int, ...], dtype: torch.dtype) -> Ref:
        """Only the first size may be a `Ref`."""
        sizes: Any = shape
        strides = tuple([math.prod(sizes[axis + 1 :]) for axis in range(len(shape))])
        joined, self._joined = self._joined, None
        tensor = self.call(self._allocate, shape, strides, dtype)
        tensor.dtype, self._joined = dtype, joined
        return tensor

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Ref:
        return self.call(Tensor.zero_, self.empty(shape, dtype))

    def rows(self, B: int) -> Ref:
        """T * B"""
        return self.call_once(mul, self.T, B)

    def address(self, tensor: Ref | Part) -> Ref:
        """It does not keep the tensor alive, so the call that takes it must take the tensor too."""
        whole, offset = (tensor.whole, tensor.offset) if isinstance(tensor, Part) else (tensor, 0)
        address = self._new_ref()
        self._add(
            f"{address.name} = {whole.name}.data_ptr()" + f" + {self._source(offset, [])}" * (offset > 0), [whole]
        )
        return address

    def finish(self, results: Sequence[Ref | None]) -> PreparedPass:
        self._add_joined()
        returned = f"return [{', '.join(self._source(result, []) for result in results)}]"
        for ref, dropped in self._dropped_after.items():
            if ref is not self.T and ref not in results:
                dropped.append(ref)
        lines = ["def run(tensors, T):"]
        for code, dropped, is_in_loop in self._lines:
            lines.append("    " * (1 + is_in_loop) + code + "".join(f"; {ref.name} = None" for ref in dropped))
        exec(_compiled("\n".join([*lines, f"    {returned}"])), self._constants)
        prepared: PreparedPass = self._constants.pop("run")
        return prepared

    def _new_ref(self) -> Ref:
        return Ref(next(self._names))

    def _add_call(self, target: str, function: Any, args: Sequence[Any], results: list[Ref]) -> None:
        for result in results:  # most calls return a tensor like their first
            result.dtype = args[0].dtype if args and type(args[0]) is Ref else None
        used = list(results)
        callee, *arguments = [self._source(each, used) for each in (function, *args)]
        self._add(f"{target} = {callee}({', '.join(arguments)})", used)

    def _add_joined(self) -> None:
        if self._joined:
            (add_all, items), self._joined = self._joined, None
            add_all(self, items)

    def _add(self, code: str, used: Sequence[Ref]) -> None:
        self._add_joined()
        line = _Line(code, [], self._loop_dropped is not None)
        self._lines.append(line)
        # The next step of a loop needs the same values again, so they are dropped after the whole loop.
        self._dropped_after |= dict.fromkeys(used, line.dropped if self._loop_dropped is None else self._loop_dropped)

    def _source(self, value: Any, used: list[Ref]) -> str:
        """The expression for an argument. Its Refs are added to `used`."""
        if type(value) is Part:
            value = self.call(value.view, value.whole)
        if type(value) is Ref:
            used.append(value)
            return value.name
        if type(value) is tuple and _holds_a_ref(value):
            return f"({', '.join([self._source(each, used) for each in value])},)"
        name = next(self._names)
        self._constants[name] = value
        return name


def _holds_a_ref(value: Any) -> bool:
    return type(value) in (Ref, Part) or (type(value) is tuple and any(map(_holds_a_ref, value)))


@functools.lru_cache(maxsize=MAX_PREPARED)
def _compiled(source: str) -> CodeType:
    """Sizes are among the constants, so most passes that differ only in their sizes share their code."""
    return compile(source, "<prepared pass>", "exec")
