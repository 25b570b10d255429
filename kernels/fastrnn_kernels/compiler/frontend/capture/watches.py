"""Guards on what a cell reads and Dynamo does not guard, found from the Python frames of a real step.

Dynamo guards nothing in a function that it does not enter, such as one behind `allow_in_graph` or a library's operator.
Elsewhere it misses, by version, the environment, a change to a class or a module, and a list in a tuple.
"""

from __future__ import annotations

import gc
import inspect
import os
import sys
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain, islice
from operator import attrgetter, call, is_
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any
from weakref import WeakSet

from torch import Tensor, nn

from .... import _compat
from .. import trees
from ..refusal import Refusal

LIBRARIES = {*sys.stdlib_module_names, "torch", "numpy", "triton", __name__.partition(".")[0]}
# What these give changes without an assignment that could be watched.
UNSTEADY = ("time", "datetime", "random", "secrets", "uuid", "_contextvars", "numpy.random")
MAX_ITEMS = 256  # of one container that are searched for further things to watch


class Watch:
    """Holds for as long as each of its reads gives the same objects."""

    def __init__(self, reads: Iterable[Callable[[], Iterable[Any]]] = ()) -> None:
        self.set(reads)

    def set(self, reads: Iterable[Callable[[], Iterable[Any]]]) -> None:
        with_end = [*reads, (self,).__iter__]  # which shows a change of length
        self._reads = with_end, [x for read in with_end for x in read()]

    def holds(self) -> bool:
        reads, objects = self._reads
        return len(reads) == 1 or all(map(is_, chain.from_iterable(map(call, reads)), objects))


class Frames:
    """The user's functions that have run, each with its arguments and the globals that it names."""

    def __init__(self) -> None:
        self.roots: dict[CodeType, list[Any]] = {}
        self.variables: set[str] = set()  # of the environment
        self._frames: list[FrameType] = []
        self._functions: WeakSet[FunctionType] = WeakSet()  # without those that only a step has made
        self._in_backward: set[CodeType] = set()

    @contextmanager
    def recording(self) -> Iterator[None]:
        before = sys.gettrace()
        sys.settrace(self._enter)
        try:
            yield
        finally:
            sys.settrace(before)
            # A finished frame refers to its function. `gc.get_referrers` would miss one that `gc.freeze` has hidden.
            self._functions.update(x for x in gc.get_referents(*self._frames) if isinstance(x, FunctionType))
            self._frames.clear()

    def _enter(self, frame: FrameType, event: str, argument: Any) -> None:
        code = frame.f_code
        if code is type(os.environ).__getitem__.__code__ and frame.f_locals["self"] is os.environ:
            self.variables.add(frame.f_locals["key"])
        elif _is_users(frame.f_globals.get("__name__")):
            self.roots.setdefault(code, []).extend([*frame.f_locals.values(), *map(frame.f_globals.get, code.co_names)])
            self._frames.append(frame)
            if _compat.autograd.is_in_backward():
                self._in_backward.add(code)

    def all_reads(self) -> list[Any]:
        """To find out whether a step changes anything."""
        return [read for _, reads in self._reached(self.roots) for read in reads]

    def backward_reads(self) -> list[Any]:
        """Those of the functions that have run in the backward pass, such as an autograd.Function's `backward`."""
        codes, reads = self._in_backward, list[Any]()
        keys = [constant for code in codes for constant in code.co_consts if isinstance(constant, str)]
        for thing, own_reads in self._reached(dict.fromkeys(codes, self._functions_of(codes))):
            reads += [partial(map, thing.get, keys)] if isinstance(thing, dict) else own_reads
        return reads

    def unguarded_reads(self, traced: Collection[CodeType]) -> list[Any]:
        """`traced` is the code that Dynamo has entered."""
        entered = {code: things for code, things in self.roots.items() if code in traced}
        reached, class_data = self._reached(entered), []
        reads: list[Any] = [partial(_environment, self.variables)] if self.variables else []
        for thing, own_reads in reached:
            if isinstance(thing, (type, ModuleType)):
                reads += own_reads
                class_data += [x for read in own_reads for x in read() if isinstance(thing, type) and not callable(x)]
            elif type(thing) is tuple and _is_list_of_literals_in(thing):
                reads.append(partial(_items, thing))
        reads += [read for _, own_reads in self._reached(dict.fromkeys(entered, class_data)) for read in own_reads]
        if methods := [x for read in reads for x in read() if isinstance(x, FunctionType) and x.__code__ in traced]:
            reads.append(partial(map, attrgetter("__code__"), methods))  # which a notebook's reload replaces
        objects = {
            id(thing) for thing, _ in reached if _is_users(type(thing).__module__) or isinstance(thing, nn.Module)
        }
        return reads + self._reads_of_unentered([code for code in self.roots if code not in traced], objects)

    def _functions_of(self, codes: Collection[CodeType]) -> list[FunctionType]:
        return [x for x in self._functions if x.__code__ in codes]

    def _reads_of_unentered(self, codes: list[CodeType], objects: set[int]) -> list[Any]:
        """The cell's own `objects` cannot be watched, since other cells share its capture."""
        reached = self._reached(dict.fromkeys(codes, self._functions_of(codes)))
        objects = objects - {id(thing) for thing, _ in reached}
        given = [x for code in codes for x in self.roots[code] if id(x) in objects]
        if unwatchable := given + [thing for thing, _ in reached if _is_unsteady(thing)]:
            name = getattr(unwatchable[0], "__name__", type(unwatchable[0]).__name__)
            raise Refusal(f"a function that Dynamo does not enter uses `{name}`, in which a change would not be seen")
        return [read for _, own_reads in reached for read in own_reads]

    def _reached(self, roots: dict[CodeType, list[Any]]) -> list[tuple[Any, list[Any]]]:
        """All that the code can reach through the names in it, each with the reads that show a change to it."""
        quoted = {constant for code in roots for constant in code.co_consts if isinstance(constant, str)}
        names = {
            "forward",
            "_modules",
            *(code.co_name for code in roots),
            *(x for code in roots for x in code.co_names),
        }
        found, stack = {}, [thing for things in roots.values() for thing in things]
        while stack:
            thing = stack.pop()
            if id(thing) not in found and not isinstance(thing, (Tensor, str, int, float)):
                reads = _reads(thing, names, quoted, roots)
                is_library = isinstance(thing, ModuleType) and not _is_users(thing.__name__)
                found[id(thing)] = thing, [] if is_library else reads
                stack += thing.__bases__ if isinstance(thing, type) else [type(thing)]
                stack += [x for read in reads for x in islice(read(), MAX_ITEMS)]
        return list(found.values())


def _reads(thing: Any, names: set[str], quoted: set[str], ran: Collection[CodeType]) -> list[Callable[[], Any]]:
    if isinstance(thing, type):  # A name that a base class has may later be given to the class itself.
        used = [name for name in names | quoted if any(name in vars(base) for base in thing.__mro__)]
        return [partial(map, vars(thing).get, used)] * bool(used and _is_users(thing.__module__))
    reads: list[Callable[[], Any]] = []
    if isinstance(thing, dict):
        reads = [thing.keys, thing.values]
    elif isinstance(thing, (list, tuple, set, deque)):
        reads = [thing.__iter__]
    elif inspect.ismethod(thing):
        return [lambda: (thing.__self__, thing.__func__)]
    elif hasattr(type(thing), "cache_info"):  # whose entries are among its referents
        return [partial(gc.get_referents, thing)]
    elif isinstance(thing, partial):
        reads = [lambda: (thing.func, thing.args, thing.keywords)]
    elif isinstance(thing, FunctionType) and thing.__code__ in ran:
        reads = [
            partial(map, thing.__globals__.get, thing.__code__.co_names),
            lambda: (thing.__code__, thing.__defaults__, thing.__kwdefaults__),
            lambda: [x for variable in thing.__closure__ or () for x in gc.get_referents(variable)],
        ]
    if slots := names.intersection(getattr(type(thing), "__slots__", ())):
        reads.append(lambda: [getattr(thing, name, None) for name in slots])
    attributes = vars(thing) if hasattr(type(thing), "__dictoffset__") and type(thing).__dictoffset__ else None
    if attributes is not None and (used := [*names.intersection(attributes), *filter(str.isidentifier, quoted)]):
        reads.append(partial(map, attributes.get, used))
    return reads


def _is_users(module: str | None) -> bool:
    return (module or "").partition(".")[0] not in LIBRARIES


def _is_list_of_literals_in(items: tuple[Any, ...]) -> bool:
    has_list = any(type(x) is list or (type(x) is tuple and _is_list_of_literals_in(x)) for x in items)
    return has_list and all(isinstance(x, (int, float, str)) for x in trees.leaves(items))


def _items(tree: Any) -> list[Any]:
    """The leaves of nested lists and tuples, and each None among them."""
    return [x for branch in tree for x in _items(branch)] if isinstance(tree, (tuple, list)) else [tree]


def _is_unsteady(thing: Any) -> bool:
    if inspect.isbuiltin(thing):  # whose `__self__` is its module, or the object that it is bound to
        thing = thing.__self__
    module = (
        thing.__name__
        if isinstance(thing, ModuleType)
        else (thing if isinstance(thing, type) else type(thing)).__module__
    )
    is_mutable = isinstance(thing, Iterator) or type(thing).__name__ == "ndarray"
    return is_mutable or any(f"{module}.".startswith(f"{name}.") for name in UNSTEADY)


def _environment(variables: set[str]) -> list[str | None]:
    return [None if value is None else sys.intern(value) for value in map(os.environ.get, variables)]
