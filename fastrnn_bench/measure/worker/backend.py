"""Finds out what really ran a model's recurrence, by watching it run."""

from typing import Any

from torch import nn
from torch.autograd import _disable_profiler_legacy, _enable_profiler_legacy, profiler_legacy

from fastrnn_bench.measure.worker.harness import ModelHarness

_TORCHSCRIPT_SCOPE = 2  # RecordScope::TORCHSCRIPT_FUNCTION
_TELLTALES = {"aten::_cudnn_rnn": "cudnn", "aten::mkldnn_rnn_layer": "onednn", "Torch-Compiled Region": "inductor"}


def observe_backend(subject: ModelHarness) -> str:
    # torch.profiler may attach CUPTI even to record only the CPU, and that slows every later launch. This one cannot.
    # Its records are read raw, because making a tree of them takes far longer than a model of many operations runs.
    _enable_profiler_legacy(profiler_legacy.profile().config())
    try:
        subject.forward()
    finally:
        threads = _disable_profiler_legacy()
    calls = [event for events in threads for event in events if event.kind() == "push"]
    names = {event.name().partition(": ")[0] for event in calls}
    for telltale, backend in _TELLTALES.items():
        if telltale in names:
            return backend
    if any(event.scope() == _TORCHSCRIPT_SCOPE for event in calls):  # type: ignore[attr-defined]
        return "torchscript"
    return _planned_by_our_modules(subject) or "torch"


def _planned_by_our_modules(subject: ModelHarness) -> str:
    """The planner's choice for each call of a fastrnn_kernels module, asked for under that call's own switches."""
    backends = []

    def ask(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        if any(base.__module__.startswith("fastrnn_kernels") for base in type(module).__mro__):
            from fastrnn_kernels import explain

            backends.append(explain(module, *args, **kwargs).backend)

    with nn.modules.module.register_module_forward_hook(ask, with_kwargs=True):
        subject.forward()
    return "+".join(dict.fromkeys(backends))
