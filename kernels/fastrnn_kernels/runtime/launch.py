"""Launches a kernel with little work for the host.

Triton takes longer to look up a compiled kernel than to launch it, and asks the driver about each tensor that it gets.
So this module remembers each compiled kernel, and passes it bare addresses.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from .. import _compat, notice
from ..spec import Spec
from .prepared import Part, PassBuilder, Ref

# One direction's tensors, some of them None, in groups. Triton 3.6 mistypes a tuple that holds both tensors and tuples.
KernelArgs = Sequence[Sequence[Any]]
Grid = tuple[int, int, int]

_kernels: dict[tuple[Any, ...], Any] = {}  # for all passes, by all that Triton's choice may depend on


class Options(NamedTuple):
    """How a kernel is compiled and launched. The last four are as in `Config`."""

    warps: int
    is_cooperative: bool = False
    flushes_denormals: bool = False  # whether libdevice takes them for zero
    max_registers: int = 0
    programs_per_multiprocessor: int = 1
    cluster: int = 1
    reserved_bytes: int = 0


def launch(
    builder: PassBuilder,
    function: Any,
    grid: Grid,
    directions: Sequence[KernelArgs],
    numbers: tuple[Ref | int, ...],
    constants: tuple[int, ...],
    S: Spec,
) -> None:
    """`launch_with` for a cell's kernel, whose last argument is `S`."""
    options = Options(
        warps=S.shape.warps,
        is_cooperative=S.config.needs_sync,
        flushes_denormals=not S.cell.signature.is_users,
        max_registers=S.config.max_registers,
        programs_per_multiprocessor=S.config.programs_per_multiprocessor,
        cluster=S.config.cluster,
        reserved_bytes=S.config.reserved_bytes,
    )
    launch_with(builder, function, grid, directions, numbers, (*constants, S.constants), options)


def launch_with(
    builder: PassBuilder,
    function: Any,
    grid: Grid,
    directions: Sequence[KernelArgs],
    numbers: tuple[Ref | int, ...],
    constants: tuple[Any, ...],
    options: Options,
) -> None:
    """Adds a launch of `function(directions, *numbers, *constants)` to a pass.

    Which kernel Triton picks depends on the device, on the constants, and on which tensors are absent or not aligned to
    16 bytes. So the dtypes must follow from the constants, and the function must not be specialised to its numbers.
    """
    refs = dict.fromkeys(ref for groups in directions for group in groups for ref in group if ref is not None)
    addresses = {ref: builder.address(ref) for ref in refs}
    args = _replaced(directions, addresses), *numbers, *constants
    wholes = tuple([ref.whole if isinstance(ref, Part) else ref for ref in refs])
    launcher = Launcher(function, grid, directions, list(refs), constants, options, builder.device)
    builder.warm_ups.append(functools.partial(launcher.warm_up, args))
    builder.call(launcher.run, args, tuple(addresses.values()), wholes)


def _replaced(directions: Sequence[KernelArgs], values: dict[Any, Any], with_names: bool = False) -> tuple[Any, ...]:
    """The groups as tuples, with each tensor's value in its place. A kernel reads a NamedTuple by name."""

    def replaced(group: Sequence[Any]) -> Any:
        make = getattr(group, "_make", tuple) if with_names else tuple
        return make(map(values.get, group or (None,)))  # Triton's launcher takes no empty tuple

    return tuple(tuple(map(replaced, groups)) for groups in directions)


class Launcher:
    """One launch of a prepared pass."""

    def __init__(
        self,
        function: Any,
        grid: Grid,
        directions: Sequence[KernelArgs],
        refs: Sequence[Ref | Part],
        constants: tuple[Any, ...],
        options: Options,
        device: int,
    ) -> None:
        self._function, self._grid, self._refs, self._options = function, grid, refs, options
        self._directions = _replaced(directions, {ref: ref for ref in refs}, with_names=True)
        self._key = id(function), device, options, constants, _replaced(directions, dict(zip(refs, itertools.count())))
        self._handles: dict[tuple[bool, ...], Callable[..., None]] = {}

    def run(self, args: tuple[Any, ...], addresses: Sequence[int], tensors: Sequence[Tensor]) -> None:
        """`args` are the kernel's, with addresses for tensors. The other two have an entry for each of the `refs`."""
        misaligned = () if math.gcd(16, *addresses) == 16 else tuple([address % 16 > 0 for address in addresses])
        if handle := self._handles.get(misaligned) or self._find_handle(misaligned):
            handle(*args)
        else:  # the interpreter compiles nothing, so it always comes here
            _kernels[self._key, misaligned] = self._run_through_triton(args, tensors)

    def _find_handle(self, misaligned: tuple[bool, ...]) -> Callable[..., None] | None:
        kernel: Any = _kernels.get((self._key, misaligned))
        if not _compat.triton.can_relaunch(kernel):
            return None
        return self._handles.setdefault(misaligned, _compat.triton.relauncher(kernel, self._grid))

    def warm_up(self, args: tuple[Any, ...]) -> None:
        """Compiles the kernel for the tensors that are expected. `args` have Refs for the numbers not known yet."""
        tensors = {ref: _expected(ref) for ref in self._refs}
        self._kernel_for(tensors, [2 if isinstance(arg, Ref) else arg for arg in args[1:]])(warmup=True)

    def _run_through_triton(self, args: tuple[Any, ...], tensors: Sequence[Tensor]) -> Any:
        """Compiles the kernel if need be, launches it, and returns it."""
        pairs = zip(self._refs, tensors, strict=True)
        views = {ref: ref.view(tensor) if isinstance(ref, Part) else tensor for ref, tensor in pairs}
        own = self._options
        warps = own.warps * own.programs_per_multiprocessor
        return compile_and_launch(self._kernel_for(views, args[1:]), warps, own.cluster, own.reserved_bytes)

    def _kernel_for(self, tensors: dict[Ref | Part, Any], others: Sequence[Any]) -> Callable[..., Any]:
        own = self._options
        options = {"num_warps": own.warps, "launch_cooperative_grid": own.is_cooperative, "enable_fp_fusion": True}
        options["enable_reflect_ftz"] = own.flushes_denormals
        if own.max_registers:
            options["maxnreg"] = own.max_registers
        directions = _replaced(self._directions, tensors, with_names=True)
        return functools.partial(self._function.run, directions, *others, grid=self._grid, **options)


def _expected(ref: Ref | Part) -> Any:
    whole, offset = (ref.whole, ref.offset) if isinstance(ref, Part) else (ref, 0)
    return _compat.triton.stand_in(whole.dtype, offset)


def compile_and_launch(run: Callable[..., Any], warps: int, cluster: int = 1, reserved_bytes: int = 0) -> Any:
    """Returns the kernel. `run` is its function's, and a multiprocessor is to hold that many warps of it."""
    with _compat.triton.without_slp_vectorizer(), notice.compiling():
        kernel = _compat.triton.in_clusters(run(warmup=True), cluster, reserved_bytes)
        if limit := _register_limit(kernel, warps):
            _compat.triton.in_clusters(run(warmup=True, **limit), cluster, reserved_bytes)
        return run(warmup=False, **limit)


def _register_limit(kernel: Any, warps: int) -> dict[str, int]:
    """Where a kernel has to spill, ptxas sometimes gives it only 32 registers, and spills kilobytes.

    A stated limit prevents that. It also changes the code of sound kernels, so only those that need it get one.
    """
    limit = min(255, 65536 // (32 * warps))
    registers, spilled_bytes = _compat.triton.register_usage(kernel)
    return {"maxnreg": limit} if spilled_bytes > 256 and registers <= limit // 2 else {}
