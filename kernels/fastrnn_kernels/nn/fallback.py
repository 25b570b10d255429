"""The fallback to the operator behind torch.nn's own module, which is cuDNN on a GPU."""

import torch
from torch import Tensor, nn

from .call import Call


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
