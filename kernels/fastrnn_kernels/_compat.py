"""Every private or version-dependent name of torch and Triton that this package uses.

Each name has a fallback, so its removal upstream costs speed or memory, but never breaks an import or a call. Call the
functions as `_compat.name()`, because the tests reload this module with one name after another taken away.
"""

import enum
import functools
import importlib.util
import inspect
import logging
import os
import pkgutil
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn


def _find(root: Any, path: str, fallback: Any = None) -> Any:
    try:
        return functools.reduce(getattr, path.split("."), root)
    except AttributeError:
        return fallback


def _undecorated(function: Any = None, **options: Any) -> Any:
    """Stands in for a jit decorator that is missing. The kernels then stay plain functions that nobody calls."""
    return function or _undecorated


# Triton

try:
    import triton
    import triton.language as tl
except ImportError as error:
    TRITON_MISSING, INTERPRETED, jit, tl = f"Triton cannot be imported ({error})", False, _undecorated, None
else:
    TRITON_MISSING, jit = "", triton.jit
    INTERPRETED = bool(_find(triton, "knobs.runtime.interpret", os.environ.get("TRITON_INTERPRET") == "1"))


def can_relaunch(kernel: Any) -> bool:
    """Whether a launch's result can be launched again as `kernel[grid](...)`, which skips Triton's cache lookup."""
    return hasattr(type(kernel), "__getitem__")


_launch_knobs = None if TRITON_MISSING else _find(triton, "knobs.runtime")
# The order of a launcher's arguments is private, and is known to be the same from Triton 3.6 to 3.9.
_KNOWS_LAUNCHER = _launch_knobs is not None and triton.__version__.startswith(("3.6.", "3.7.", "3.8.", "3.9."))


def relauncher(kernel: Any, grid: tuple[int, int, int]) -> Callable[..., None]:
    """`kernel[grid]` for the current device. It calls the kernel's launcher directly, which saves some 3 µs.

    Profilers set hooks on Triton's launches. While there is one, a launch goes the public way, which calls it.
    """
    public: Callable[..., None] = kernel[grid]
    run, function, metadata = (getattr(kernel, name, None) for name in ("run", "function", "packed_metadata"))
    if not _KNOWS_LAUNCHER or run is None or function is None or metadata is None:
        return public
    knobs: Any = _launch_knobs
    driver, (x, y, z) = triton.runtime.driver.active, grid
    device, stream_of = driver.get_current_device(), driver.get_current_stream

    def launch(*args: Any) -> None:
        enter, leave = knobs.launch_enter_hook, knobs.launch_exit_hook
        if getattr(enter, "calls", enter) or getattr(leave, "calls", leave):
            public(*args)
        else:
            run(x, y, z, stream_of(device), function, metadata, None, None, None, *args)

    return launch


_llvm = None if TRITON_MISSING else _find(triton, "_C.libtriton.llvm")
_llvm_lock = threading.RLock()


@contextmanager
def without_slp_vectorizer() -> Iterator[None]:
    """Triton compiles without LLVM's SLP vectorizer in this block, if it has the switch, as it always does for sm_80.

    In Triton 3.9, that pass fails an assertion on the code of some cells, which aborts the process.
    """
    llvm: Any = _llvm
    if "disable_slp_vectorizer" not in (_find(llvm, "optimize_module.__doc__") or ""):
        yield
        return
    with _llvm_lock:
        optimize = llvm.optimize_module

        @functools.wraps(optimize)
        def optimize_without(*args: Any, **options: Any) -> Any:
            return optimize(*args, **options | {"disable_slp_vectorizer": True})

        with mock.patch.object(llvm, "optimize_module", optimize_without):
            yield


# Gluon is experimental. If any of these names is missing, the Gluon engine is not offered.

GLUON_NAMES = (
    "BlockedLayout DistributedLinearLayout DotOperandLayout NVMMADistributedLayout NVMMASharedLayout SliceLayout "
    "SwizzledSharedLayout allocate_shared_memory arange constexpr convert_layout expand_dims float16 float32 full "
    "inline_asm_elementwise int16 int32 int64 join load max maximum minimum num_programs permute program_id reshape "
    "static_assert static_range store sum where zeros zeros_like"
)

try:
    from triton.experimental import gluon
    from triton.experimental.gluon import language as gl
    from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2
    from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

    gluon_jit, constexpr_function = gluon.jit, gluon.constexpr_function
    async_load = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared  # its name in 3.6
    commit_loads, wait_for_loads = async_copy.commit_group, async_copy.wait_group
    for _name in GLUON_NAMES.split():
        getattr(gl, _name)
except (ImportError, AttributeError) as error:
    GLUON_MISSING = f"the fastest engine needs Gluon, which this Triton lacks ({error})"
    gluon_jit = constexpr_function = _undecorated
    gl = mma_v2 = fence_async_shared = warpgroup_mma = warpgroup_mma_wait = None
    async_load = commit_loads = wait_for_loads = None
else:
    GLUON_MISSING = ""
    # Triton 3.9 holds Gluon's layout classes from C++ for good, and through them its bindings, which nanobind then
    # reports as leaks at exit. Python empties a module at exit only if it is still alive, so this keeps them alive.
    gl.BlockedLayout.modules_to_empty_at_exit = [
        module for name, module in list(sys.modules.items()) if name.startswith(gluon.__name__)
    ]


# CUDA

# Up to 2.14, torch binds a workspace to the cuBLAS handle that it gives out.
BLAS_HANDLE_HAS_WORKSPACE = torch.__version__ < "2.15.0.dev0"

current_stream: Callable[[int], int] = _find(
    torch, "_C._cuda_getCurrentRawStream", lambda device: torch.cuda.current_stream(device).cuda_stream
)


def allocator(device: int, may_skip_dispatcher: bool) -> Callable[[Any, Any, torch.dtype], Tensor]:
    """`torch.empty_strided` on the current GPU, or on the CPU if `device` is negative.

    Inductor's version skips the dispatcher, which is two thirds of the cost. It ignores deterministic mode.
    """
    device_type = "cuda" if device >= 0 else "cpu"

    def empty_strided(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype, device=device_type)

    path = f"_C._dynamo.guards._empty_strided_{device_type}"
    return _find(torch, path, empty_strided) if may_skip_dispatcher else empty_strided


# Autograd

graph_is_retained: Callable[[], bool] = _find(torch, "_C._autograd._get_current_graph_task_keep_graph", lambda: True)

_saved_tensor_hooks = _find(torch, "_C._autograd._top_saved_tensors_default_hooks", lambda _: True)
_forward_ad = torch.autograd.forward_ad
if not hasattr(_forward_ad, "_current_level"):
    _forward_ad = SimpleNamespace(_current_level=0)  # type: ignore[assignment]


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


def release_saved_tensors(ctx: Any) -> None:
    """Drops autograd's references to the saved tensors, unless the graph is retained."""
    if hasattr(ctx, "maybe_clear_saved_tensors"):
        ctx.maybe_clear_saved_tensors()


# Tracing and transforms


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


func_transforms_are_active: Callable[[], bool] = _find(torch, "_C._are_functorch_transforms_active", _probe_transforms)
is_jit_tracing: Callable[[], bool] = _find(torch, "jit.is_tracing", lambda: False)

_dispatch_modes = _find(torch, "_C._len_torch_dispatch_stack")
_key_is_included = _find(torch, "_C._dispatch_tls_is_dispatch_key_included")
_PRE_DISPATCH = _find(torch, "_C.DispatchKey.PreDispatch")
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


_DYNAMO_BUILDER = "torch._dynamo.variables.builder"


def let_dynamo_trace(ours: type) -> None:
    """Exempts this class from Dynamo's refusal of every instance of nn.LSTM, nn.GRU and nn.RNN.

    The setting `allow_rnn` would exempt torch's own modules too, and torch.compile would then unroll those over time.
    So it is switched on only while Dynamo takes in one of ours. If Dynamo changes, ours cause a graph break instead.
    """

    def patch(builder: Any) -> None:
        wrap_module, config = _find(builder, "VariableBuilder.wrap_module"), _find(builder, "config")
        if wrap_module is None or not hasattr(config, "allow_rnn"):
            return

        @functools.wraps(wrap_module)
        def wrap_ours_too(self: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
            with config.patch(allow_rnn=config.allow_rnn or isinstance(value, ours)):
                return wrap_module(self, value, *args, **kwargs)

        builder.VariableBuilder.wrap_module = wrap_ours_too

    if _DYNAMO_BUILDER in sys.modules:
        patch(sys.modules[_DYNAMO_BUILDER])
    else:  # importing Dynamo takes seconds, which a program that never compiles should not pay
        sys.meta_path.insert(0, _AfterImport(_DYNAMO_BUILDER, patch))


class _AfterImport:
    """An import hook that calls `then` on one module, as soon as that has been imported."""

    def __init__(self, name: str, then: Callable[[Any], None]) -> None:
        self.name, self.then = name, then

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != self.name:
            return None
        self.name = ""  # so that the search below passes this hook by
        spec: Any = importlib.util.find_spec(name)
        self.name = name
        if spec is not None:
            self.loader, spec.loader = spec.loader, self
        return spec

    def create_module(self, spec: Any) -> None:
        return None

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self.loader
        self.loader.exec_module(module)
        self.then(module)


# Modules


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """Those parameters that can be found faster than by getattr. Parametrized weights are not among them."""
    return module.__dict__.get("_parameters", {})


def flattened_weights(module: nn.RNNBase) -> list[Any] | None:
    """The weights, as views of the one buffer that cuDNN reads. Without them, cuDNN copies the weights at each call."""
    if not hasattr(module, "_update_flat_weights"):
        return None
    module._update_flat_weights()
    return None if any(weight is None for weight in module._flat_weights) else module._flat_weights


def register_weights(module: nn.RNNBase, names: list[list[str]]) -> None:
    """Tells nn.RNNBase that the parameters of each layer and direction have been replaced by these."""
    module._all_weights = names
    if hasattr(module, "_init_flat_weights"):
        module._init_flat_weights()


# Capturing a user's cell. Dynamo takes seconds to import, so each of these names is imported when it is first needed.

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

DispatchMode: Any = _find(torch, "utils._python_dispatch.TorchDispatchMode", object)


def capture_missing() -> str:
    """Why this torch cannot capture a cell, which then runs as its loop. Call nothing below unless this is empty."""
    for name in CAPTURE_NAMES:
        try:
            pkgutil.resolve_name(name)
        except (ImportError, AttributeError):
            return f"capturing a cell needs {name}, which this version of torch lacks"
    return ""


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
    return _find(node.meta.get("example_value"), "node.hint") is not None


def call_with_graph(wrapper: Callable[..., Any], function: Callable[[], Any]) -> Any:
    """Under torch.compile this becomes `wrapper(the function's graph)(*all that the graph reads)`."""
    return torch._higher_order_ops.wrap.dynamo_bypassing_wrapper(wrapper, function)
