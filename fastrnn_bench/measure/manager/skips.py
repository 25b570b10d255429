"""Decides which tasks cannot run on this machine, without starting a worker."""

import torch

from fastrnn_bench.measure.messages import Reply
from fastrnn_bench.measure.planning.task import Task
from fastrnn_bench.models import registry, requirements
from fastrnn_bench.models.precision import PRECISIONS
from fastrnn_bench.results.stats import Outcome


def skip_reply(task: Task, device: torch.device, interpret: bool = False) -> Reply | None:
    """A `skipped` reply if the task is known not to run here. `interpret` says that Triton's interpreter is on."""
    reason = _skip_reason(task, device, interpret)
    return Reply(Outcome(status="skipped", message=reason)) if reason else None


def _skip_reason(task: Task, device: torch.device, interpret: bool) -> str | None:
    model = registry.models()[task.model]
    is_interpreted = interpret and model.unavailable is requirements.triton
    unavailable = requirements.triton_interpreter if is_interpreted else model.unavailable
    if reason := unavailable(device) or PRECISIONS[task.case.precision].unavailable(device):
        return reason
    is_scripted_backward = model.unavailable in requirements.TORCHSCRIPT and task.backward
    if is_scripted_backward and device.type == "cuda" and task.case.precision == "amp-bf16":
        return "TorchScript's backward pass mixes fp16 into bf16 autocast on a GPU, and raises"  # as of torch 2.11
    if task.launch == "graph" and device.type != "cuda":
        return "graph replay needs an NVIDIA GPU"
    if task.launch == "graph" and model.uncapturable:
        return f"cannot be captured in a CUDA graph: {model.uncapturable}"
    return None
