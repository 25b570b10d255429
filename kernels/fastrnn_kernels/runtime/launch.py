"""Launches a kernel with little work for the host.

Triton takes longer to look up a compiled kernel than to launch it, and asks the driver about each tensor that it gets.
So this module remembers each compiled kernel, and passes it bare addresses.
"""

import functools
import math
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

from torch import Tensor

from .. import _compat, notice
from ..device.spec import Spec
from .prepared import Part, PassBuilder, Ref, items_at

# One direction's tensors, some of them None, in groups. Triton 3.6 mistypes a tuple that holds both tensors and tuples.
KernelArgs = Sequence[Sequence[Any]]
Grid = tuple[int, int, int]

_kernels: dict[tuple[Any, ...], Any] = {}  # for all passes. It has an entry for each kernel in Triton's own cache


def launch(
    builder: PassBuilder,
    function: Any,
    grid: Grid,
    directions: Sequence[KernelArgs],
    numbers: tuple[Ref | int, ...],
    constants: tuple[int, ...],
    S: Spec,
) -> None:
    """Adds a launch of `function(directions, *numbers, *constants, S)` to a pass.

    Which kernel Triton picks depends on the device, on the constants, and on which tensors are absent or not aligned to
    16 bytes. So the dtypes must follow from `S`, and the function must not be specialised to any of its numbers.
    """
    launcher = Launcher(function, grid, directions, len(numbers), constants, S, builder.device)
    builder.call(launcher.run, *numbers, *launcher.tensors)


class Launcher:
    """One launch of a prepared pass."""

    def __init__(
        self,
        function: Any,
        grid: Grid,
        directions: Sequence[KernelArgs],
        numbers: int,
        constants: tuple[int, ...],
        S: Spec,
        device: int,
    ) -> None:
        self._function, self._grid, self._numbers, self._spec = function, grid, numbers, S
        self._constants = *constants, S.constants
        size, count = len(directions[0]), len(directions)
        by_direction = [slice(n * size, (n + 1) * size) for n in range(count)]
        self._split: Any = itemgetter(*by_direction) if count > 1 else lambda groups: (groups,)
        groups = [group for each in directions for group in each]
        self._types = [getattr(group, "_make", tuple) for group in groups]  # a kernel reads a NamedTuple by name
        # Each place is an index into the tensors that are present, or -1 for one that is absent.
        given, places, slices = list[Ref | Part](), list[int](), []
        for group in groups:
            start = len(places)
            for ref in group or (None,):  # Triton's launcher takes no empty tuple
                if ref is not None:
                    given.append(ref)
                places.append(-1 if ref is None else len(given) - 1)
            slices.append(slice(start, len(places)))
        self._spread, self._cut = items_at(places), itemgetter(*slices)
        self.tensors = [ref.whole if isinstance(ref, Part) else ref for ref in given]
        self._parts = {index: ref for index, ref in enumerate(given) if isinstance(ref, Part)}
        self._offsets = [(index, part.offset) for index, part in self._parts.items() if part.offset]
        self._key = id(function), device, S, constants, tuple(places)
        self._handles: dict[tuple[bool, ...], Callable[..., None]] = {}

    def run(self, *args: Any) -> None:
        """Takes the numbers, and then the `tensors`."""
        numbers, tensors = args[: self._numbers], args[self._numbers :]
        addresses = list(map(Tensor.data_ptr, tensors))
        for index, offset in self._offsets:
            addresses[index] += offset
        misaligned = () if math.gcd(16, *addresses) == 16 else tuple([address % 16 > 0 for address in addresses])
        if handle := self._handles.get(misaligned) or self._find_handle(misaligned):
            groups = self._cut(self._spread((*addresses, None)))
            handle(self._split(groups), *numbers, *self._constants)
        else:  # the interpreter compiles nothing, so it always comes here
            _kernels[self._key, misaligned] = self._run_through_triton(numbers, tensors)

    def _find_handle(self, misaligned: tuple[bool, ...]) -> Callable[..., None] | None:
        kernel: Any = _kernels.get((self._key, misaligned))
        if not _compat.triton.can_relaunch(kernel):
            return None
        return self._handles.setdefault(misaligned, _compat.triton.relauncher(kernel, self._grid))

    def _run_through_triton(self, numbers: Sequence[int], tensors: Sequence[Tensor]) -> Any:
        """Compiles the kernel if need be, launches it, and returns it."""
        views = [self._parts[n].view(tensor) if n in self._parts else tensor for n, tensor in enumerate(tensors)]
        pairs = zip(self._types, self._cut(self._spread((*views, None))), strict=True)
        S, groups = self._spec, tuple([make(group) for make, group in pairs])
        options = {"num_warps": S.shape.warps, "launch_cooperative_grid": S.config.needs_sync, "enable_fp_fusion": True}
        options["enable_reflect_ftz"] = not S.cell.signature.is_users  # whether libdevice takes denormals for zero
        args = self._split(groups), *numbers, *self._constants
        run = functools.partial(self._function.run, *args, grid=self._grid, **options)
        with _compat.triton.without_slp_vectorizer():
            with notice.compiling():
                kernel = run(warmup=True)
            return run(warmup=False, **_register_limit(kernel, S))


def _register_limit(kernel: Any, S: Spec) -> dict[str, int]:
    """Where a kernel has to spill, ptxas sometimes gives it only 32 registers, and spills kilobytes.

    A stated limit prevents that. It also changes the code of sound kernels, so only those that need it get one.
    """
    limit = min(255, 65536 // (32 * S.shape.warps * S.config.programs_per_multiprocessor))
    registers, spilled_bytes = _compat.triton.register_usage(kernel)
    return {"maxnreg": limit} if spilled_bytes > 256 and registers <= limit // 2 else {}
