"""Compiles a generated kernel, and launches it with little work for the host."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ... import _compat
from ..._compat.triton import jit
from ...compiler.backend import codegen
from ...device import axes, math
from ...runtime.launch import compile_and_launch
from . import exchange, product_programs
from .exchange_source import MAIL
from .kernels import NUMBERS, KernelSource
from .tiling import Tiling


class Kernel:
    def __init__(self, source: KernelSource, tiling: Tiling) -> None:
        self.source, self._grid = source, (tiling.programs + source.product_programs, 1, 1)
        self._function = _define(source.name, source.text, source.narrow)
        checks_indices = "tl.device_assert" in source.text
        self._options: Any = {"num_warps": tiling.warps, "enable_fp_fusion": True, "enable_reflect_ftz": False}
        self._options |= {"debug": True, "sanitize_overflow": False} if checks_indices else {}
        self._options |= {"launch_cooperative_grid": True} if source.product_programs else {}
        self._handles: dict[Any, Callable[..., None]] = {}

    def warm_up(self, dtypes: Mapping[str, torch.dtype]) -> None:
        """Compiles it for aligned tensors, which are of fp32 unless `dtypes` names them."""
        dtypes = {**dtypes, MAIL: torch.int64}
        tensors = [_compat.triton.stand_in(dtypes.get(name, torch.float32)) for name in self.source.tensors]
        self._function.run(*tensors, *[0] * len(NUMBERS[self.source.name]), grid=None, warmup=True, **self._options)

    def __call__(self, tensors: Mapping[str, Tensor], *numbers: int) -> None:
        """Triton picks a kernel by the device, and by which tensors are aligned to 16 bytes."""
        if words := self.source.mail_words:
            device = next(tensors[name] for name in self.source.tensors if name != MAIL).device
            tensors = {**tensors, MAIL: torch.zeros(words, dtype=torch.int64, device=device)}
        given = [tensors[name] for name in self.source.tensors]
        addresses = list(map(Tensor.data_ptr, given))
        key = given[0].get_device(), *[address % 16 > 0 for address in addresses]
        if handle := self._handles.get(key):
            return handle(*addresses, *numbers)
        run = functools.partial(self._function.run, *given, *numbers, grid=self._grid, **self._options)
        kernel = compile_and_launch(run, self._options["num_warps"])
        if _compat.triton.can_relaunch(kernel):
            self._handles[key] = _compat.triton.relauncher(kernel, self._grid)
        return None


@functools.lru_cache(maxsize=256)
def _define(name: str, text: str, unaligned: tuple[str, ...]) -> Any:
    digest = hashlib.sha256(text.encode()).hexdigest()[:24]
    namespace = codegen.define(f"rows_{digest}", text, axes, exchange, math, product_programs)
    return jit(namespace[name], do_not_specialize=NUMBERS[name], do_not_specialize_on_alignment=unaligned)
