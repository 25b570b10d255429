"""Finds out which backend really ran a model's recurrence, by observing a forward pass."""

import sys
from typing import Any
from unittest import mock

import torch

from fastrnn_bench import _compat
from fastrnn_bench.measure.worker.harness import ModelHarness


def observe_backend(harness: ModelHarness) -> str:
    ours = _fastrnn_kernels_backend(harness)
    if ours.startswith("triton"):  # `Scan` captures its cell with Dynamo, which would look like torch.compile below
        return ours
    events = _compat.host_events(harness.forward)
    names = {name.partition(": ")[0] for name, _ in events}  # a compiled region's name ends with its number
    for event, backend in _compat.BACKEND_EVENTS.items():
        if event in names:
            return backend
    if any(scope == _compat.TORCHSCRIPT_SCOPE for _, scope in events):
        return "torchscript"
    return ours or "torch"


def _fastrnn_kernels_backend(harness: ModelHarness) -> str:
    """The planner's choice for each call of a fastrnn_kernels module or of `scan`, or "" if the model makes none.

    The planner is asked during the call, so that the answer reflects the autocast and cuDNN settings of that very call.
    A hook for all modules cannot do the asking, because a scan runs as its loop while there is such a hook.
    """
    if "fastrnn_kernels" not in sys.modules:
        return ""
    import fastrnn_kernels as fk
    from fastrnn_kernels.nn import recurrent, scan

    backends = []
    run_module, run_scan = recurrent.Recurrent.forward, scan.scan_sequence

    def observed_module(module: Any, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            backends.append(fk.explain(module, *args, **kwargs).backend)
        return run_module(module, *args, **kwargs)

    def observed_scan(
        cell: Any, xs: Any, state: Any, lengths: Any, resets: Any, reverse: bool, engine: str, batch_first: bool
    ) -> Any:
        if not torch.compiler.is_compiling():
            backends.append(fk.explain(fk.Scan(cell, batch_first, reverse, engine), xs, state, lengths, resets).backend)
        return run_scan(cell, xs, state, lengths, resets, reverse, engine, batch_first)

    with (
        mock.patch.object(recurrent.Recurrent, "forward", observed_module),
        mock.patch.object(scan, "scan_sequence", observed_scan),
    ):
        harness.forward()
    return "+".join(dict.fromkeys(backends))
