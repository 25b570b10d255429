"""The fallback to the operator behind torch.nn's own module, which is cuDNN on a GPU."""

import torch
from torch import Tensor, nn

from .. import _compat
from .base import RecurrentBase
from .call import Call
from .route import BUILTIN, CUDNN, LOOP, capability, is_transformed


def backend(module: RecurrentBase, call: Call) -> str:
    """The fastest of torch's ways that computes the call correctly."""
    plain_call = call.lengths is None and call.resets is None and not module.return_state_sequence
    regularised = module.zoneout > 0 or (module.dropconnect > 0 and module.training)
    is_exporting = _compat.autograd.is_exporting()
    in_full_graph = torch.compiler.is_dynamo_compiling() and not is_exporting and not _compat.modules.may_break_graph()
    if not module._has_builtin or not plain_call or regularised or in_full_graph or is_transformed():
        return LOOP
    if not call.x.is_cuda or not torch.backends.cudnn.enabled:
        return BUILTIN
    if is_exporting or _compat.autograd.is_jit_tracing():  # the loop would freeze T, and the program may run elsewhere
        return CUDNN
    is_hopper_or_later = torch.version.cuda is not None and capability(call.x.device) >= 90
    dtype = torch.float16 if call.autocast else call.dtype
    return LOOP if is_hopper_or_later and cudnn_is_wrong(module.hidden_size, dtype) else CUDNN


def cudnn_is_wrong(hidden_size: int, dtype: torch.dtype) -> bool:
    """cuDNN 9.19 on Hopper gives wrong fp16 results at most multiples of 8, but not of 32, from 40 to 184.

    They are 50% off at hidden size 40, batch 8. The rule leaves a margin around the sizes where that was seen.
    """
    return dtype == torch.float16 and hidden_size <= 256 and hidden_size % 8 == 0 and hidden_size % 32 != 0


def run_builtin(module: nn.RNNBase, call: Call, weights: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
    count = module.num_layers * (2 if module.bidirectional else 1)
    widths = [module.proj_size or module.hidden_size] + [module.hidden_size] * (module.mode == "LSTM")
    states = [state.contiguous() for state in call.states] or [call.x.new_zeros(count, call.batch, w) for w in widths]
    hx = states if module.mode == "LSTM" else states[0]
    # cuDNN has a backward pass only in training mode, so eval is training without dropout.
    dropout, train = module.dropout if module.training else 0.0, module.training or torch.is_grad_enabled()
    settings = weights, module.bias, module.num_layers, dropout, train, module.bidirectional
    operator = getattr(torch, module.mode.lower())
    if call.packed is None:
        y, *last = operator(call.x, hx, *settings, False)
    else:
        y, *last = operator(call.x, call.packed.batch_sizes, hx, *settings)
    return y, last
