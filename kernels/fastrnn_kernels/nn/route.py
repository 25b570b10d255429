"""Chooses the backend of a call. It is decided by rule before anything runs, so an exception never changes it."""

from typing import NamedTuple

import torch
from torch import Tensor

from .. import _compat, gpu
from ..arguments import LayerConfig, Weights
from ..device.spec import Spec
from ..engines.engine import Plan
from ..engines.single_step import plan_step
from ..ops import layer
from ..ops.boundary import is_traced
from ..planning import planner
from ..runtime import cublas
from .base import RecurrentBase, check_engine
from .call import Call
from .fallback import cudnn_is_wrong

LOOP, BUILTIN, CUDNN = "torch-loop", "torch", "cudnn"


class Route(NamedTuple):
    """`backend` starts with "triton" exactly when our kernels run the recurrence."""

    backend: str
    reason: str


class Choice(NamedTuple):
    """A route, and what the planner found on the way."""

    backend: str
    reason: str
    plan: Plan | None = None  # a traced graph makes its own
    single_step: Spec | None = None
    is_one_stack: bool = False  # the kernels take all layers in one call, and `plan` may need them to


def route(module: RecurrentBase, call: Call, config: LayerConfig, weights: Weights) -> Choice:
    check_engine(module.engine)
    if module.engine == "torch":
        return Choice(LOOP, 'engine="torch" asks for the reference loop')
    if call.batch == 0:
        return Choice(LOOP, "an empty batch leaves nothing to launch")
    if cause := obstacle(call.x.device, call.dtype):
        if module.engine == "triton":
            raise RuntimeError(f'engine="triton" cannot serve this call: {cause}. engine="auto" would use torch.')
        return Choice(_fallback(module, call), cause)
    if is_traced(call.x):
        reason = "a traced or compiled graph plans each launch when it runs"
        return Choice("triton", reason, is_one_stack=_runs_as_one_stack(module, call.x, weights))
    problem = layer.describe(config, weights, call.dtype, call.x.is_cuda)
    one_step = call.packed is None and call.x.shape[0] == 1
    plain_step = one_step and _is_plain_inference(module, call)
    if plain_step and (spec := plan_step(problem, call.batch, module.input_size)):
        return Choice("triton-single", "one step without gradients takes one launch a layer", None, spec)
    T = call.x.shape[0] if call.packed is None else len(call.packed.batch_sizes)
    plan = planner.plan(problem, T, call.batch, call.x.device)
    same_dtype = not call.autocast or call.dtype == torch.float16  # under autocast, cuDNN may pick fp16 regardless
    # With gradients, a step through the loops took 0.8 to 0.9 of cuDNN's time. Without, 1.1, and up to 3.4 on the GPU.
    loses = plan.loses_to_cudnn or (one_step and not _is_trained(call.x, weights))
    if loses and module.engine == "auto" and same_dtype and _fallback(module, call) == CUDNN:
        size = f"{problem.weight_bytes / 2**20:.3g} MiB of recurrent weights at batch {call.batch}"
        return Choice(CUDNN, f"cuDNN is faster than the kernels for {'a single step of ' * one_step}{size}")
    if is_one_stack := _runs_as_one_stack(module, call.x, weights):
        plan = layer.plan_stack(plan, config, weights, T, call.batch, module.num_layers, _is_trained(call.x, weights))
    return Choice(plan.backend, plan.reason, plan, None, is_one_stack)


def _runs_as_one_stack(module: RecurrentBase, x: Tensor, first: Weights) -> bool:
    """Whether the kernels take all layers at once, which is less work for the host, and allows a wavefront.

    Layer by layer, a frozen first layer saves nothing, and a hook can offload each layer's saved tensors in turn.
    """
    drops_out = module.training and module.dropout > 0
    if module.num_layers == 1 or drops_out or module.return_state_sequence:
        return False
    hooked = not torch.compiler.is_compiling() and _compat.autograd.may_hook_saved_tensors()
    return not torch.is_grad_enabled() or (_is_trained(x, first) and not hooked)


def obstacle(device: torch.device, dtype: torch.dtype) -> str:
    """Why the kernels cannot run here and now. It is empty if they can."""
    on_gpu = device.type == "cuda"
    if not on_gpu and not (device.type == "cpu" and _compat.triton.INTERPRETED):
        return f"the tensors are on the {device.type} device, and the kernels need a GPU"
    if _compat.triton.TRITON_MISSING:
        return _compat.triton.TRITON_MISSING
    if dtype not in (torch.float32, torch.float16, torch.bfloat16):
        return f"the kernels have no {dtype}"
    if on_gpu and cublas.MISSING:
        return cublas.MISSING
    if on_gpu and _capability(device) < 80:
        return "the kernels need compute capability 8.0 or later"
    if _transformed():
        return "the kernels do not run under torch.func's transforms"
    if _compat.autograd.is_exporting() or _compat.autograd.is_jit_tracing():
        return "an exported or traced program could not differentiate the kernels"
    return ""


def _is_trained(x: Tensor, first: Weights) -> bool:
    """Judged by the input and the first recurrent weight alone. Only speed and memory depend on the answer."""
    return torch.is_grad_enabled() and (x.requires_grad or first.weight_hh.requires_grad)


def _is_plain_inference(module: RecurrentBase, call: Call) -> bool:
    """No derivative is asked for, no random mask is drawn, and every row takes every step."""
    random = module.training and (module.zoneout or module.dropconnect or module.dropout)
    differentiated = torch.is_grad_enabled() or _compat.autograd.may_carry_tangents()
    return not (differentiated or random or module.return_state_sequence) and call.lengths is None


def _fallback(module: RecurrentBase, call: Call) -> str:
    """The fastest of torch's ways that computes the call correctly."""
    plain_call = call.lengths is None and call.resets is None and not module.return_state_sequence
    regularised = module.zoneout > 0 or (module.dropconnect > 0 and module.training)
    compiling = torch.compiler.is_compiling() and not _compat.autograd.is_exporting()
    if not module._has_builtin or not plain_call or regularised or compiling or _transformed():
        return LOOP
    if not call.x.is_cuda or not torch.backends.cudnn.enabled:
        return BUILTIN
    if (
        _compat.autograd.is_exporting() or _compat.autograd.is_jit_tracing()
    ):  # the loop would freeze T, and the program may run elsewhere
        return CUDNN
    return LOOP if cudnn_is_wrong(module.hidden_size, torch.float16 if call.autocast else call.dtype) else CUDNN


def _capability(device: torch.device) -> int:
    if torch.compiler.is_compiling():  # which warns of every cached function that it meets
        return 10 * torch.cuda.get_device_capability(device)[0]
    return gpu.describe(device).capability


def _transformed() -> bool:
    return not torch.compiler.is_compiling() and _compat.autograd.func_transforms_are_active()
