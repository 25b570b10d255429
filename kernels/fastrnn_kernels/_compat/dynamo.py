"""Private names for capturing a user's cell. Dynamo takes seconds to import, so each is imported when first needed."""

import enum
import functools
import inspect
import logging
import pkgutil
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from .lookup import find

CAPTURE_NAMES = (
    "torch._dynamo.config.patch",
    "torch._dynamo.exc.TorchDynamoException",
    "torch._dynamo.graph_break",
    "torch._dynamo.guards.GuardBuilder.CLOSURE_MATCH",
    "torch._dynamo.guards.install_guard",
    "torch._dynamo.run",
    "torch._dynamo.source.AttrSource",
    "torch._dynamo.source.DictGetItemSource",
    "torch._dynamo.symbolic_convert.InstructionTranslator",
    "torch._dynamo.variables.AutogradFunctionVariable",
    "torch._dynamo.variables.ConstantVariable.is_literal",
    "torch._dynamo.variables.UserDefinedClassVariable",
    "torch._dynamo.variables.UserMethodVariable.call_function",
    "torch._dynamo.variables.VariableTracker.build",
    "torch._dynamo.variables.base.AttributeMutationExisting",
    "torch._dynamo.variables.base.ValueMutationExisting",
    "torch._higher_order_ops.wrap.dynamo_bypassing_wrapper",
    "torch._meta_registrations",
    "torch._subclasses.fake_tensor.DataDependentOutputException",
    "torch._subclasses.fake_tensor.DynamicOutputShapeException",
    "torch._subclasses.fake_tensor.FakeTensorMode",
    "torch.nn.modules.module._global_backward_hooks",
    "torch.nn.modules.module._global_backward_pre_hooks",
    "torch.nn.modules.module._global_forward_hooks",
    "torch.nn.modules.module._global_forward_pre_hooks",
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
    # Dynamo counts the captures of all cells of one class together. We count those of each cell.
    "recompile_limit": sys.maxsize,
    "accumulated_recompile_limit": sys.maxsize,
}
# The names of nodes in Dynamo's graphs.
APPLY_FUNCTION, ENTER_AUTOCAST, EXIT_AUTOCAST = "autograd_function_apply", "_enter_autocast", "_exit_autocast"

_HIDES_ATTRIBUTES = torch.__version__ < "2.12"
PYTREE_NODES: dict[Any, Any] = find(torch, "utils._pytree.SUPPORTED_NODES", {})
DispatchMode: Any = find(torch, "utils._python_dispatch.TorchDispatchMode", object)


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
    return fake_tensor.FakeTensorMode(allow_non_fake_inputs=True), errors


@contextmanager
def dynamo_settings() -> Iterator[None]:
    """For the time in which Dynamo traces a cell. Fake tensors then log no traceback for a mistake in its shapes."""
    config, log = torch._dynamo.config, logging.getLogger("torch._subclasses.fake_tensor")
    was_disabled, log.disabled = log.disabled, True
    try:
        settings = {name: value for name, value in DYNAMO_SETTINGS.items() if hasattr(config, name)}
        with config.patch(settings), _guarding_classes():
            yield
    finally:
        log.disabled = was_disabled


@contextmanager
def _guarding_classes() -> Iterator[None]:
    """Has Dynamo read and guard what a user's class holds.

    By itself it cannot read a number on an autograd.Function, such as `Spike.scale`. An older one reads `Config.leak`
    and calls a method without a guard, and so would miss a new value, or a method that a notebook has reloaded.
    """
    from torch._dynamo import guards, source, variables

    def read_class(self: Any, original: Any, tx: Any, name: str) -> Any:
        owner = self.fn_cls if isinstance(self, variables.AutogradFunctionVariable) else self.value
        value = inspect.getattr_static(owner, name, NotImplemented)
        is_data = variables.ConstantVariable.is_literal(value) or isinstance(value, (Tensor, enum.Enum))
        if self.source and is_data and value is not NotImplemented and not name.startswith("__"):
            return variables.VariableTracker.build(tx, value, source.AttrSource(self.source, name))
        return original(self, tx, name)

    def call_method(self: Any, original: Any, *args: Any, **kwargs: Any) -> Any:
        place = getattr(self, "source_fn", None) or self.source
        if isinstance(place, source.DictGetItemSource) and not (self.fn.__module__ or "").startswith("torch."):
            guards.install_guard(place.make_guard(guards.GuardBuilder.CLOSURE_MATCH))
        return original(self, *args, **kwargs)

    mends: list[Any] = [
        (variables.AutogradFunctionVariable, x, read_class) for x in ("var_getattr", "tp_getattro_impl")
    ]
    if torch.__version__ < "2.16":
        mends += [(variables.UserDefinedClassVariable, "var_getattr", read_class)]
        mends += [(variables.UserFunctionVariable, "call_function", call_method)]
    with ExitStack() as stack:
        for owner, name, mend in mends:
            if hasattr(owner, name):
                stack.enter_context(mock.patch.object(owner, name, functools.partialmethod(mend, getattr(owner, name))))
        yield


def mend_tracing() -> None:
    """Lets an older torch trace two common things, on which it would raise.

    With `self.spike = Spike.apply`, Dynamo steps into `apply` as into any other bound method. And for an nn.LSTMCell
    without biases on a GPU, the check of the fused operator's arguments asks None for its device.
    """
    if torch.__version__ >= "2.16":
        return
    method: Any = torch._dynamo.variables.UserMethodVariable
    metas: Any = torch._meta_registrations
    call, check = method.call_function, getattr(metas, "rnn_cell_checkSizes", None)

    def call_function(self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        if self.fn is getattr(torch.autograd.Function.apply, "__func__", None):
            return self.obj.call_method(tx, "apply", args, kwargs)
        return call(self, tx, args, kwargs)

    method.call_function = call_function
    if check is not None:
        metas.rnn_cell_checkSizes = lambda *args: None if args[2] is None else check(*args)


def without_tracing(function: Callable[..., Any]) -> Callable[..., Any]:
    """Runs what Dynamo has made of the function, if its guards hold, or else the function itself."""
    return torch._dynamo.run(function)


def dynamo_error() -> type[Exception]:
    """What Dynamo raises for code that it cannot trace."""
    return torch._dynamo.exc.TorchDynamoException


def has_global_module_hooks() -> bool:
    """torch's own `_has_any_global_hook` stays true for good after a hook that took keyword arguments is removed."""
    module = torch.nn.modules.module
    forward = module._global_forward_pre_hooks or module._global_forward_hooks
    return bool(forward or module._global_backward_pre_hooks or module._global_backward_hooks)


def side_effect() -> str:
    """What the function that Dynamo is compiling does besides computing tensors, if anything. A backend may ask."""
    from torch._dynamo.symbolic_convert import InstructionTranslator
    from torch._dynamo.variables.base import AttributeMutationExisting, ValueMutationExisting

    try:
        output = InstructionTranslator.current_tx().output
        effects = output.side_effects
        for variable in effects._get_modified_vars():
            if isinstance(variable.mutation_type, (AttributeMutationExisting, ValueMutationExisting)):
                names = list(effects.store_attr_mutations.get(variable, ()))
                return f"assigns to `{names[0]}`" if names else "changes a container that outlives the step"
        # A newer Dynamo runs a copy of a generator that has not started. This cache holds what the cell reads.
        read = output.variable_tracker_cache
        if isinstance(read, dict) and any("GeneratorObject" in type(x.unwrap()).__name__ for x in read.values()):
            return "takes from a generator that outlives the step"
        if effects.tensor_hooks or output.backward_state:
            return "registers a hook"
        return "draws from Python's `random`" if output.random_calls else ""
    except AttributeError as error:
        return f"may have side effects, which this version of torch does not show ({error})"


def python_draws() -> int:
    """How often the code that Dynamo has traced so far calls Python's `random`."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return len(getattr(InstructionTranslator.current_tx().output, "random_calls", ()))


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
