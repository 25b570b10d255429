"""Private and version-dependent names of autograd, and of the transforms and tracers that are built on it."""

import operator
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from .lookup import find

graph_is_retained: Callable[[], bool] = find(torch, "_C._autograd._get_current_graph_task_keep_graph", lambda: True)

_graph_task = find(torch, "_C._current_graph_task_id", lambda: -1)
_saved_tensor_hooks = find(torch, "_C._autograd._top_saved_tensors_default_hooks", lambda _: True)
_inference_mode = find(torch, "_C._InferenceMode", torch.inference_mode)
_set_grad_enabled = find(torch, "_C._set_grad_enabled", torch.set_grad_enabled)
_forward_ad = torch.autograd.forward_ad
if not hasattr(_forward_ad, "_current_level"):
    _forward_ad = SimpleNamespace(_current_level=0)  # type: ignore[assignment]


# A thread numbers the nodes that it makes.
next_node_number: Callable[[], int] = find(torch, "_C._autograd._get_sequence_nr", lambda: 0)


def node_number(node: Any) -> int:
    return node._sequence_nr() if hasattr(node, "_sequence_nr") else 0


def is_in_backward() -> bool:
    return bool(_graph_task() >= 0)


def may_hook_saved_tensors() -> bool:
    return bool(_saved_tensor_hooks(False))


def may_carry_tangents() -> bool:
    """False only if forward-mode differentiation is certainly off."""
    return _forward_ad._current_level >= 0


def version(tensor: Tensor) -> int:
    """A count of the tensor's changes in place, or 0 if that is not known."""
    return 0 if tensor.is_inference() else getattr(tensor, "_version", 0)


def is_batched(tensor: Tensor) -> bool:
    """Whether this gradient stands for a batch of them, as under vmap or `is_grads_batched`. It then has no storage."""
    try:
        tensor.untyped_storage()
    except (NotImplementedError, RuntimeError):
        return True
    return False


def guard(tensors: Sequence[Tensor], free_axis: int, sequences: int = 1) -> Callable[..., bool]:
    """A quick test of whether as many other tensors are like these, apart from strides and one size of the first ones.

    It compares types, dtypes, devices, shapes, `requires_grad`, which tensors are the same, and the modes that act on
    them: autocast, inference mode, dispatch modes, transforms and jit's tracer. It may say no although they are alike.
    """
    make = find(torch, "_C._dynamo.guards.TensorGuards")
    if make is None:
        return lambda *tensors: False
    if len(set(firsts := _first_positions(tensors))) < len(tensors):  # One guard refuses a tensor that is given twice.
        each = [guard([tensor], free_axis, n < sequences) for n, tensor in enumerate(tensors)]
        return lambda *others: _first_positions(others) == firsts and all(map(operator.call, each, others))
    sizes: list[list[int | None]] = [list(tensor.shape) for tensor in tensors]
    for shape in sizes[:sequences]:
        shape[free_axis] = None
    return make(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=[[None] * len(each) for each in sizes]).check


def _first_positions(tensors: Sequence[Tensor]) -> list[int]:
    ids = list(map(id, tensors))
    return list(map(ids.index, ids))


def outside_inference_mode(function: Callable[..., Any], *args: Any) -> Any:
    """Calls it without gradients. The public context managers take as long as a small cell's guards."""
    with _inference_mode(False):  # which restores the switch of gradients too
        _set_grad_enabled(False)
        return function(*args)


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copies each source to its target, all in one launch where torch can."""
    if hasattr(torch, "_foreach_copy_"):
        torch._foreach_copy_(list(targets), list(sources))
    else:
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)


def not_a_view(tensor: Tensor) -> Tensor:
    """The contiguous tensor, which autograd then treats as the owner of its memory. Nothing else may use that."""
    if getattr(tensor, "_base", tensor) is None:
        return tensor
    return find(torch, "ops.aten._unsafe_view", lambda tensor, shape: tensor.clone())(tensor, tensor.shape)


def release_saved_tensors(ctx: Any) -> None:
    """Drops autograd's references to the saved tensors, unless the graph is retained."""
    if hasattr(ctx, "maybe_clear_saved_tensors"):
        ctx.maybe_clear_saved_tensors()


class _RefusedByTransforms(torch.autograd.Function):
    """torch.func refuses a Function that has no `setup_context`."""

    @staticmethod
    def forward(ctx: Any) -> None:
        return None


def _probe_transforms() -> bool:
    try:
        _RefusedByTransforms.apply()
    except RuntimeError:
        return True
    return False


func_transforms_are_active: Callable[[], bool] = find(torch, "_C._are_functorch_transforms_active", _probe_transforms)
is_jit_tracing: Callable[[], bool] = find(torch, "jit.is_tracing", lambda: False)

_dispatch_modes = find(torch, "_C._len_torch_dispatch_stack")
_key_is_included = find(torch, "_C._dispatch_tls_is_dispatch_key_included")
_PRE_DISPATCH = find(torch, "_C.DispatchKey.PreDispatch")
_CAN_SEE_MODES = None not in (_dispatch_modes, _key_is_included, _PRE_DISPATCH)
_HAS_EXPORT_FLAG = hasattr(torch.compiler, "_is_exporting_flag")


def may_be_in_dispatch_mode() -> bool:
    """False only if no `TorchDispatchMode`, such as FakeTensorMode or make_fx's tracer, is active on this thread."""
    return not _CAN_SEE_MODES or _dispatch_modes() > 0 or _key_is_included(_PRE_DISPATCH)


def is_exporting() -> bool:
    """In torch 2.11, the public function is also true under torch.compile."""
    if _HAS_EXPORT_FLAG:
        return torch.compiler._is_exporting_flag  # type: ignore[attr-defined]
    return torch.compiler.is_exporting()


def backward_of(node: Any) -> Any:
    """The `backward` of the autograd.Function that has made this node."""
    return find(node, "_forward_cls.backward")


def is_once_differentiable(backward: Any) -> bool:
    return getattr(backward, "__code__", None) is torch.autograd.function.once_differentiable(print).__code__


def is_hooked(tensor: Any) -> bool:
    """Whether the backward pass calls a hook on this tensor or on its node, or retains its gradient."""
    with tensor.grad_fn.register_hook(print) as after, tensor.grad_fn.register_prehook(print) as before:
        node_is_hooked = len(after.hooks_dict_ref()) + len(before.hooks_dict_ref()) > 2
    return node_is_hooked or tensor.retains_grad or bool(getattr(tensor, "_backward_hooks", True))


def check_linalg_errors(info: Tensor, name: str) -> None:
    """Raises the error of torch.linalg's function of that name, if the `info` of any matrix is not zero."""
    torch.ops.aten._linalg_check_errors(info, name, is_matrix=False)
