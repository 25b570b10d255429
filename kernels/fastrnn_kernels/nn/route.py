"""Which implementation serves a call. It is decided by rule before anything runs: an exception never reroutes."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .. import _triton, fused, gpu, matmul, planner
from .builtin import cudnn_is_wrong
from .call import Call

if TYPE_CHECKING:
    from ..engines.spec import Spec
    from ..layer import Form, Weights
    from ..planner import Plan
    from .recurrent import Recurrent

ENGINES = ("auto", "torch", "triton")
LOOP, BUILTIN, CUDNN = "torch-loop", "torch", "cudnn"


class Route(NamedTuple):
    """`backend` starts with "triton" exactly when our kernels run the recurrence."""

    backend: str
    reason: str


class Choice(NamedTuple):
    """A route, and what the planner found on the way."""

    backend: str
    reason: str
    plan: Plan | None = None  # of the loops. A compiled graph makes its own
    single_step: Spec | None = None


def route(module: Recurrent, call: Call, form: Form, weights: Weights) -> Choice:
    check_engine(module.engine)
    if module.engine == "torch":
        return Choice(LOOP, 'engine="torch" asks for the plain loop')
    if call.batch == 0:
        return Choice(LOOP, "an empty batch leaves nothing to launch")
    if obstacle := _obstacle(module, call):
        if module.engine == "triton":
            raise RuntimeError(f'engine="triton" cannot serve this call: {obstacle}. engine="auto" would use torch.')
        return Choice(_hand_over(module, call), obstacle)
    if torch.compiler.is_compiling():
        return Choice("triton", "a compiled graph plans each launch when it runs")
    recurrence = fused.describe(form, weights, planner.precision(call.dtype, call.x.is_cuda))
    one_step = call.packed is None and call.x.shape[0] == 1
    plain_step = one_step and _is_plain_inference(module, call)
    if plain_step and (spec := planner.single_step(recurrence, call.batch, module.input_size)):
        return Choice("triton-single", "one step without gradients takes one launch a layer", None, spec)
    plan = planner.plan(recurrence, call.batch, call.x.device)
    same_dtype = not call.autocast or call.dtype == torch.float16  # under autocast, cuDNN may pick fp16 regardless
    # With gradients, a step through the loops took 0.8 to 0.9 of cuDNN's time. Without, 1.1, and up to 3.4 on the GPU.
    loses = plan.loses_to_cudnn or (one_step and not _is_trained(call.x, weights))
    if loses and module.engine == "auto" and same_dtype and _hand_over(module, call) == CUDNN:
        size = f"{recurrence.weight_bytes / 2**20:.3g} MiB of recurrent weights at batch {call.batch}"
        return Choice(CUDNN, f"cuDNN is faster than the kernels for {'a single step of ' * one_step}{size}")
    return Choice(plan.backend, plan.reason, plan)


def stacks(module: Recurrent, choice: Choice, x: Tensor, first: Weights) -> bool:
    """Whether the kernels take all layers at once, which is less work for the host.

    One by one, a frozen first layer needs no tape, and a hook can move each tape away before the next is made.
    """
    if module.num_layers == 1 or choice.backend == LOOP or (module.training and module.dropout > 0):
        return False
    hooked = not torch.compiler.is_compiling() and torch._C._autograd._top_saved_tensors_default_hooks(False)
    return not torch.is_grad_enabled() or (_is_trained(x, first) and not hooked)


def check_engine(engine: str) -> None:
    if engine not in ENGINES:
        raise ValueError(f"engine must be one of {', '.join(map(repr, ENGINES))}, got {engine!r}")


def _obstacle(module: Recurrent, call: Call) -> str:
    """Why the kernels cannot serve the call; empty if they can."""
    x = call.x
    if module.proj_size:
        return "the kernels have no proj_size"
    if not x.is_cuda and not (x.is_cpu and _triton.INTERPRETED):
        return f"the tensors are on the {x.device.type} device, and the kernels need a GPU"
    if _triton.MISSING:
        return _triton.MISSING
    if call.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        return f"the kernels have no {call.dtype}"
    if x.is_cuda and matmul.MISSING:
        return matmul.MISSING
    if x.is_cuda and _capability(x.device) < 80:
        return "the kernels need compute capability 8.0 or later"
    if _transformed():
        return "the kernels do not run under torch.func's transforms"
    if _exporting() or torch.jit.is_tracing():
        return "an exported or traced program could not differentiate the kernels"
    return ""


def _is_trained(x: Tensor, first: Weights) -> bool:
    """As far as the input and the first layer's recurrent weight tell. Only speed and memory depend on it."""
    return torch.is_grad_enabled() and (x.requires_grad or first.weight_hh.requires_grad)


def _is_plain_inference(module: Recurrent, call: Call) -> bool:
    """No derivative is asked for, no random mask is drawn, and every row takes every step."""
    random = module.training and (module.zoneout or module.dropconnect or module.dropout)
    return not (torch.is_grad_enabled() or forward_ad._current_level >= 0 or random) and call.lengths is None


def _hand_over(module: Recurrent, call: Call) -> str:
    """The fastest of torch's ways that computes the call correctly."""
    plain_call = call.lengths is None and call.resets is None
    regularised = module.zoneout > 0 or (module.dropconnect > 0 and module.training)
    compiling = torch.compiler.is_compiling() and not _exporting()
    if not module._has_builtin or not plain_call or regularised or compiling or _transformed():
        return LOOP
    if not call.x.is_cuda or not torch.backends.cudnn.enabled:
        return BUILTIN
    return LOOP if cudnn_is_wrong(module.hidden_size, torch.float16 if call.autocast else call.dtype) else CUDNN


def _capability(device: torch.device) -> int:
    if torch.compiler.is_compiling():  # which warns of every cached function that it meets
        return 10 * torch.cuda.get_device_capability(device)[0]
    return gpu.describe(device).capability


def _exporting() -> bool:
    """In torch 2.11, `torch.compiler.is_exporting()` is also true under torch.compile."""
    return torch.compiler._is_exporting_flag


def _transformed() -> bool:
    return not torch.compiler.is_compiling() and torch._C._are_functorch_transforms_active()
