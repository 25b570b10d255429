"""Finds out which backend really ran a model's recurrence, by observing a forward pass."""

import sys

from fastrnn_bench import _compat
from fastrnn_bench.measure.worker.harness import ModelHarness

_OF_TORCH = {"", "torch", "cudnn"}  # no route, and the routes to torch's own operator, which chooses a library


def observe_backend(harness: ModelHarness) -> str:
    ours = _fastrnn_kernels_backend(harness)
    if not set(ours.split("+")) <= _OF_TORCH:  # `Scan` captures its cell with Dynamo, which would look like Inductor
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
    """The backend of each call of a fastrnn_kernels module or of `scan`, or "" if the model makes none."""
    if "fastrnn_kernels" not in sys.modules:  # importing it takes seconds
        return ""
    import fastrnn_kernels

    with fastrnn_kernels.record_routes() as routes:
        harness.forward()
    return "+".join(dict.fromkeys(route.backend for route in routes))
