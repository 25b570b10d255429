"""Gluon's names for Hopper's copy engine (TMA) and its barriers."""

from typing import Any

from .triton import TRITON_MISSING

tma: Any = None
mbarrier: Any = None
TensorDescriptor: Any = None
tma_load: Any = None
tma_store: Any = None

if not TRITON_MISSING:
    from triton.experimental.gluon.language.nvidia import hopper
    from triton.experimental.gluon.nvidia import hopper as host

    tma, mbarrier, TensorDescriptor = hopper.tma, hopper.mbarrier, host.TensorDescriptor
    tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared  # their names in 3.6
    tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
