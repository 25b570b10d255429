"""Private names for capturing a user's cell. Dynamo takes seconds to import, so each is imported when first needed."""

import enum
import functools
import inspect
import logging
import pkgutil
import re
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import CodeType
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from .autograd import is_once_differentiable
from .lookup import find

CAPTURE_NAMES = (
    "torch._dynamo.config.patch",
    "torch._dynamo.config.replay_side_effects",
    "torch._dynamo.convert_frame.compile_lock",
    "torch._dynamo.eval_frame.TorchPatcher.patch",
    "torch._dynamo.eval_frame._stance.stance",
    "torch._dynamo.exc.TorchDynamoException",
    "torch._dynamo.graph_break",
    "torch._dynamo.guards.GuardBuilder.ID_MATCH",
    "torch._dynamo.guards.install_guard",
    "torch._dynamo.output_graph.OutputGraph.add_cleanup_hook",
    "torch._dynamo.run",
    "torch._dynamo.side_effects.SideEffects._get_modified_vars",
    "torch._dynamo.source.AttrSource",
    "torch._dynamo.symbolic_convert.InstructionTranslator",
    "torch._dynamo.variables.AutogradFunctionVariable",
    "torch._dynamo.variables.ConstDictVariable.is_new_item",
    "torch._dynamo.variables.ConstantVariable.is_literal",
    "torch._dynamo.variables.TorchInGraphFunctionVariable",
    "torch._dynamo.variables.UserFunctionVariable",
    "torch._dynamo.variables.UserMethodVariable.call_function",
    "torch._dynamo.variables.VariableTracker.build",
    "torch._dynamo.variables.base.AttributeMutationExisting",
    "torch._dynamo.variables.base.ValueMutationExisting",
    "torch._dynamo.variables.functions.WrapperUserFunctionVariable.call_function",
    "torch._dynamo.variables.higher_order_ops.AutogradFunctionApplyVariable.trace_backward_graph",
    "torch._dynamo.variables.higher_order_ops.dynamo_enable_grad",
    "torch._higher_order_ops.wrap.dynamo_bypassing_wrapper",
    "torch._meta_registrations",
    "torch._subclasses.fake_tensor.DataDependentOutputException",
    "torch._subclasses.fake_tensor.DynamicOutputShapeException",
    "torch._subclasses.fake_tensor.FakeTensorMode",
    "torch.distributions.Distribution._validate_args",
    "torch.nn.attention._cur_sdpa_kernel_backends",
    "torch.nn.modules.module._global_backward_hooks",
    "torch.nn.modules.module._global_backward_pre_hooks",
    "torch.nn.modules.module._global_forward_hooks",
    "torch.nn.modules.module._global_forward_pre_hooks",
    "torch.ops.aten.add.Tensor._op_dk",
    "torch.ops.aten.add.Tensor._schema",
    "torch.utils._python_dispatch.TorchDispatchMode",
    "torch.utils._python_dispatch._disable_current_modes",
)
DYNAMO_SETTINGS = {
    # By default, Dynamo saves time by not looking for a new hook, a frozen or recast parameter, or a changed default.
    "skip_nnmodule_hook_guards": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
    "use_recursive_dict_tags_for_guards": False,
    "skip_guards_on_constant_func_defaults": False,
    "optimize_ddp": False,  # which would cut the graph into pieces
    "suppress_errors": False,
    "allow_rnn": True,
    "record_runtime_overhead": False,  # two events for the profiler, which take longer than a small cell's guards
    "replay_side_effects": False,
    # Dynamo counts the captures of all cells of one class together. We count those of each cell.
    "recompile_limit": sys.maxsize,
    "accumulated_recompile_limit": sys.maxsize,
}
# The names of nodes in Dynamo's graphs.
APPLY_FUNCTION, APPLY_NONSTRICT = "autograd_function_apply", "flat_apply"
SET_GRAD_ENABLED = "_set_grad_enabled"
ENTER_DIFFERENTIATION = (
    "_saved_tensors_hooks_disable",
    "_grad_increment_nesting",
    "_jvp_increment_nesting",
    "_enter_dual_level",
)
EXITS = "_exit_autocast", "_exit_inference_mode", "_vmap_decrement_nesting"
ENTERS: dict[str, Callable[[Any], Any]] = {  # each with what leaves the context, given the node's result
    "_enter_autocast": lambda context: context.__exit__(None, None, None),
    "_enter_inference_mode": lambda context: context.__exit__(None, None, None),
    "_vmap_increment_nesting": lambda level: torch._C._functorch._vmap_decrement_nesting(),
}

_HIDES_ATTRIBUTES = torch.__version__ < "2.12"
PYTREE_NODES: dict[Any, Any] = find(torch, "utils._pytree.SUPPORTED_NODES", {})
DispatchMode: Any = find(torch, "utils._python_dispatch.TorchDispatchMode", object)

_patches = ExitStack()
_caches: list[str] = []  # the cached functions that the step which is being traced has called


def capture_missing() -> str:
    """Why this torch cannot capture a cell, which then runs as its loop. Call nothing below unless this is empty."""
    for name in CAPTURE_NAMES:
        try:
            pkgutil.resolve_name(name)
        except (ImportError, AttributeError):
            return f"capturing a cell needs {name}, which this version of torch lacks"
    return ""


def attributes_of(container: Any) -> dict[str, Any]:
    """An older Dynamo cannot read the `__dict__` of a subclass of dict, list or tuple."""
    return {} if _HIDES_ATTRIBUTES and torch.compiler.is_dynamo_compiling() else getattr(container, "__dict__", {})


def without_dispatch_modes() -> AbstractContextManager[Any]:
    return torch.utils._python_dispatch._disable_current_modes()


def written_arguments(op: Any) -> list[int]:
    """The positions of the arguments that an ATen operator changes."""
    aliases = [argument.alias_info for argument in op._schema.arguments]
    return [position for position, alias in enumerate(aliases) if alias is not None and alias.is_write]


def out_of_place(name: str, op: Any) -> Any:
    """The overload of the named ATen operator that takes the arguments of the in-place `op`, or None."""

    def types_of(overload: Any) -> list[str]:
        return [str(argument.type) for argument in overload._schema.arguments]

    packet: Any = getattr(torch.ops.aten, name, None)
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    return next((x for x in overloads if types_of(x) == types_of(op) and not written_arguments(x)), None)


def named_arguments(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """An ATen operator's arguments by name, with its defaults."""
    declared = op._schema.arguments
    defaults = {argument.name: argument.default_value for argument in declared}
    return defaults | {argument.name: given for argument, given in zip(declared, args, strict=False)} | kwargs


def fake_tensors() -> tuple[AbstractContextManager[Any], tuple[type[Exception], ...]]:
    """A mode in which tensors have no data, and the errors of operators that need some."""
    from torch._subclasses import fake_tensor

    errors = fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException
    mode = fake_tensor.FakeTensorMode(allow_non_fake_inputs=True)
    mode._allow_unsafe_data_ptr_access = False  # so that a library's kernel raises, and does not read address 0
    return mode, errors


def compile_lock() -> AbstractContextManager[Any]:
    """Dynamo's own reentrant lock. Its settings belong to the process, and a second lock could deadlock with it."""
    return torch._dynamo.convert_frame.compile_lock


def compile_step(function: Callable[..., Any], backend: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compile`, without the patches that its first use leaves all over torch."""
    with mock.patch.object(torch._dynamo.eval_frame.TorchPatcher, "patch", lambda: None):
        return torch.compile(function, backend=backend, fullgraph=True, dynamic=False)


@contextmanager
def dynamo_settings() -> Iterator[None]:
    """For the time in which Dynamo traces a cell. Fake tensors then log no traceback for a mistake in its shapes."""
    config = torch._dynamo.config
    with (
        config.patch({name: value for name, value in DYNAMO_SETTINGS.items() if hasattr(config, name)}),
        mock.patch.object(logging.getLogger("torch._subclasses.fake_tensor"), "disabled", True),
        without_validation(),
        # Any other stance would delay the capture, forbid it, or give it to another backend.
        torch.compiler.set_stance(
            "force_eager" if torch._dynamo.eval_frame._stance.stance == "force_eager" else "default"
        ),
    ):
        yield


def restoring_attention_backends() -> AbstractContextManager[Any]:
    """A cell's `sdpa_kernel` sets them for the whole process."""
    from torch.nn import attention

    return attention.sdpa_kernel(attention._cur_sdpa_kernel_backends())


def without_validation() -> AbstractContextManager[Any]:
    """A distribution's check of its arguments branches on data."""
    return mock.patch.object(torch.distributions.Distribution, "_validate_args", False)


def drop_guards(sources: re.Pattern[str]) -> None:
    """For a backend to call. It drops the guards on those sources, and two others.

    The switch of `without_validation` is off only during the trace, so a guard on it would never hold. And hooks on
    saved tensors matter only to a backend that would inline them.
    """
    guards = _output().guards.inner
    for guard in list(guards):
        is_of_hooks = getattr(guard.create_fn, "__name__", "") == "AUTOGRAD_SAVED_TENSORS_HOOKS"
        if is_of_hooks or "_validate_args" in guard.name or sources.match(guard.name):
            guards.discard(guard)


def _read_function_attribute(self: Any, original: Any, tx: Any, name: str) -> Any:
    """By itself, Dynamo cannot read a number on an autograd.Function, such as `Spike.scale`."""
    from torch._dynamo import source, variables

    value = inspect.getattr_static(self.fn_cls, name, NotImplemented)
    is_data = variables.ConstantVariable.is_literal(value) or isinstance(value, (Tensor, enum.Enum))
    if self.source and is_data and value is not NotImplemented and not name.startswith("__"):
        return variables.VariableTracker.build(tx, value, source.AttrSource(self.source, name))
    return original(self, tx, name)


def _call_bound_apply(self: Any, original: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """With `self.spike = Spike.apply`, an older Dynamo steps into `apply` as into any other bound method."""
    if self.fn is getattr(torch.autograd.Function.apply, "__func__", None):
        return self.obj.call_method(tx, "apply", args, kwargs)
    return original(self, tx, args, kwargs)


def _skip_flattening(self: Any, original: Any, *args: Any) -> Any:
    """`flatten_parameters` only moves weights in memory, and reads their addresses, which Dynamo cannot."""
    if self.fn is torch.nn.RNNBase.flatten_parameters:
        return torch._dynamo.variables.ConstantVariable.create(None)
    return original(self, *args)


def _compare_with_none(original: Any, result: bool, tx: Any, args: Any, kwargs: Any) -> Any:
    """An older Dynamo cannot trace `tensor == None`, as snnTorch writes it."""
    variables = torch._dynamo.variables
    is_of_tensor = isinstance(args[0], variables.TensorVariable)
    if is_of_tensor and isinstance(args[1], variables.ConstantVariable) and args[1].value is None:
        return variables.ConstantVariable.create(result)
    return original(tx, args, kwargs)


def _trace_backward(self: Any, original: Any, *args: Any) -> Any:
    """Dynamo traces a backward with gradients off, which hides its `no_grad` from a second derivative."""
    operators = torch._dynamo.variables.higher_order_ops
    is_nested = isinstance(operators.dynamo_enable_grad, functools.partial)  # a backward may apply its own Function
    mode = torch.no_grad if is_nested or is_once_differentiable(self.bwd_fn) else torch.enable_grad
    with mock.patch.object(operators, "dynamo_enable_grad", functools.partial(lambda *_: mode())):
        return original(self, *args)


def _call_wrapper(self: Any, original: Any, *args: Any) -> Any:
    """Dynamo ignores a cache, and calls the function behind it."""
    if hasattr(self.wrapper_obj, "cache_info") and not (self.wrapper_obj.__module__ or "").startswith("torch."):
        _caches.append(self.wrapper_obj.__name__)
    return original(self, *args)


def _call_unentered(self: Any, original: Any, *args: Any) -> Any:
    """Dynamo guards only the code of a function that it does not enter, which closures of other values share."""
    from torch._dynamo import guards

    function = self.fn if getattr(self, "is_constant", False) else getattr(self, "value", None)
    if self.source and inspect.isfunction(function) and not (function.__module__ or "").startswith("torch."):
        guards.install_guard(self.source.make_guard(guards.GuardBuilder.ID_MATCH))
    return original(self, *args)


def patch_tracing(substitutes: dict[Any, Any]) -> None:
    """Patches Dynamo until `unpatch_tracing`, or until the trace that is under way ends. Dynamo holds its lock.

    It traces the `substitutes` in place of those functions of torch.
    """
    from torch._dynamo import variables

    def call_substitute(self: Any, original: Any, tx: Any, *args: Any) -> Any:
        if inspect.isbuiltin(self.value) and self.value in substitutes:
            return variables.UserFunctionVariable(substitutes[self.value]).call_function(tx, *args)
        return _call_unentered(self, original, tx, *args)

    _output().add_cleanup_hook(unpatch_tracing)
    _caches.clear()
    patches: list[Any] = [
        (variables.AutogradFunctionVariable, "var_getattr", _read_function_attribute),
        (variables.AutogradFunctionVariable, "tp_getattro_impl", _read_function_attribute),
        (variables.TorchInGraphFunctionVariable, "call_function", call_substitute),
        (variables.UserFunctionVariable, "call_function", _call_unentered),
        (variables.UserMethodVariable, "call_function", _call_bound_apply),
        (variables.UserMethodVariable, "call_function", _skip_flattening),
        (variables.higher_order_ops.AutogradFunctionApplyVariable, "trace_backward_graph", _trace_backward),
        (variables.functions.WrapperUserFunctionVariable, "call_function", _call_wrapper),
    ]
    for owner, name, patch in patches:
        if hasattr(owner, name):
            _patches.enter_context(mock.patch.object(owner, name, functools.partialmethod(patch, getattr(owner, name))))
    handlers = getattr(torch._dynamo.symbolic_convert, "compare_op_handlers", {})
    mended = {x: functools.partial(_compare_with_none, handlers[x], x == "!=") for x in ("==", "!=") if x in handlers}
    _patches.enter_context(mock.patch.dict(handlers, mended))
    # For an nn.LSTMCell without biases on a GPU, an older torch asks None for its device.
    if check := getattr(torch._meta_registrations, "rnn_cell_checkSizes", None):
        lenient = lambda *args: None if args[2] is None else check(*args)  # noqa: E731
        _patches.enter_context(mock.patch.object(torch._meta_registrations, "rnn_cell_checkSizes", lenient))


def unpatch_tracing() -> None:
    _patches.close()


def _output() -> Any:
    """What Dynamo has gathered in the trace that is under way."""
    return torch._dynamo.symbolic_convert.InstructionTranslator.current_tx().output


def traced_code() -> frozenset[CodeType]:
    """The code of each function that Dynamo has entered. A backend may ask."""
    return frozenset(_output().tracing_context.traced_code)


def numpy_function(node: Any) -> str:
    """The name of the NumPy function, method or operator that Dynamo imitates with this node, if it does."""
    is_imitation = type(node.target).__name__.startswith("numpy_")
    return node.target.__name__.removeprefix("wrapped_") if is_imitation else ""


def definition_for_autograd(op: Any) -> Callable[..., Any] | None:
    """A library's operator as its CPU runs it under autograd, if it has such a kernel. A GPU's is often opaque."""
    op = op.default if isinstance(op, torch._ops.OpOverloadPacket) and op.overloads() == ["default"] else op
    if not isinstance(op, torch._ops.OpOverload) or op.namespace in ("aten", "prim", "prims"):
        return None
    key = torch._C.DispatchKey.AutogradCPU
    return functools.partial(op._op_dk, key) if op.has_kernel_for_dispatch_key(key) else None


def without_tracing(function: Callable[..., Any]) -> Callable[..., Any]:
    """Runs what Dynamo has made of the function, if its guards hold, or else the function itself."""
    frames, public = torch._dynamo.eval_frame, torch._dynamo.run(function)
    set_callback = find(torch, "_C._dynamo.eval_frame.set_eval_frame")

    def run(*args: Any) -> Any:
        """Under the default stance, all else that the public wrapper does is for code that is compiled or run."""
        if frames._stance.stance != "default" or getattr(frames._stance, "skip_guard_eval_unsafe", False):
            return public(*args)
        before = set_callback(False)
        try:
            return function(*args)
        finally:
            set_callback(before)

    return run if set_callback else public


def dynamo_error() -> type[Exception]:
    """What Dynamo raises for code that it cannot trace."""
    return torch._dynamo.exc.TorchDynamoException


def has_global_module_hooks() -> bool:
    """torch's own `_has_any_global_hook` stays true for good after a hook that took keyword arguments is removed."""
    module = torch.nn.modules.module
    forward = module._global_forward_pre_hooks or module._global_forward_hooks
    return bool(forward or module._global_backward_pre_hooks or module._global_backward_hooks)


def assignments() -> list[tuple[Any, Any]]:
    """The objects that outlive the function that Dynamo is compiling, and that it changes. A backend may ask.

    Each comes with an attribute's name or a dict's key. For any other change, both are None.
    """
    from torch._dynamo.variables.base import AttributeMutationExisting, ValueMutationExisting

    effects, found = _output().side_effects, list[tuple[Any, Any]]()
    objects = {id(effects.id_to_variable.get(id(thing))): thing for thing in effects.keepalive}
    for variable in effects._get_modified_vars():
        if isinstance(variable.mutation_type, (AttributeMutationExisting, ValueMutationExisting)):
            thing, names = objects.get(id(variable)), list(effects.store_attr_mutations.get(variable, ()))
            if type(thing) is set and "_non_persistent_buffers_set" in repr(variable.source):
                # An assignment to a buffer adds its name to this set again, or discards it again.
                found += [(None, None)] * (variable.as_python_constant() != thing)
            elif isinstance(thing, (dict, list, set, deque)):  # a subclass may have both attributes and items
                keys = None if names else _changed_keys(variable)
                found += [(None, None)] if keys is None else [(thing, key) for key in keys]
            else:
                found += [(thing, name) for name in names] or [(None, None)]
    return found


def _changed_keys(variable: Any) -> list[Any] | None:
    """None unless the variable is a dict that has lost no item, and whose keys are constants."""
    if not hasattr(variable, "original_items"):
        return None
    items = {key.vt: value for key, value in variable.items.items()}
    if list(map(id, items))[: len(variable.original_items)] != list(map(id, variable.original_items)):
        return None
    keys = [key for key, value in items.items() if variable.is_new_item(variable.original_items.get(key), value)]
    return [key.as_python_constant() for key in keys] if all(key.is_python_constant() for key in keys) else None


def side_effect() -> str:
    """What else that function does besides computing tensors, if anything."""
    try:
        output = _output()
        effects = output.side_effects
        # A newer Dynamo runs a copy of a generator that has not started. This cache holds what the cell reads.
        read = output.variable_tracker_cache
        if isinstance(read, dict) and any("GeneratorObject" in type(x.unwrap()).__name__ for x in read.values()):
            return "takes from a generator that outlives the step"
        if effects.tensor_hooks or output.backward_state:
            return "calls register_hook"
        if _caches:
            return f"calls `{_caches[0]}`, whose cache Dynamo would ignore"
        return "draws from Python's `random`" if output.random_calls else ""
    except AttributeError as error:
        return f"may have side effects, which this version of torch does not show ({error})"


def python_draws() -> int:
    """How often the code that Dynamo has traced so far calls Python's `random`."""
    return len(getattr(_output(), "random_calls", ()))


def break_graph() -> None:
    torch._dynamo.graph_break()


def is_tensor_hook(forward: Any) -> bool:
    """Whether this is the forward graph of the autograd.Function into which an older Dynamo turns `register_hook`.

    Its `forward` is a view, and is in one of Dynamo's own files, which leave no frame in a stack trace.
    """
    stacks = [node.meta.get("stack_trace") or "" for node in forward.graph.nodes if node.target == "view_as"]
    return any(stack.endswith("orig_fwd(*args, **kwargs)\n") for stack in stacks)


def unwraps_float(node: Any) -> bool:
    """Dynamo passes a Python float that has changed between calls as a tensor. Is this the node that takes it out?"""
    if (node.op, node.target) != ("call_method", "item") or node.args[0].op != "placeholder":
        return False
    return find(node.meta.get("example_value"), "node.hint") is not None


def call_with_graph(wrapper: Callable[..., Any], function: Callable[[], Any]) -> Any:
    """Under torch.compile this becomes `wrapper(the function's graph)(*all that the graph reads)`."""
    return torch._higher_order_ops.wrap.dynamo_bypassing_wrapper(wrapper, function)
