"""Finds out which backend really ran a model's recurrence, by observing a forward pass."""

from typing import Any

from torch import nn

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
    """The planner's choice for each call of a fastrnn_kernels module, or "" if the model calls none.

    A hook asks the planner, so that the answer reflects the autocast and cuDNN settings of that very call.
    """
    backends = []

    def ask_planner(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        if any(base.__module__.startswith("fastrnn_kernels") for base in type(module).__mro__):
            from fastrnn_kernels import explain

            backends.append(explain(module, *args, **kwargs).backend)

    with nn.modules.module.register_module_forward_hook(ask_planner, with_kwargs=True):
        harness.forward()
    return "+".join(dict.fromkeys(backends))
