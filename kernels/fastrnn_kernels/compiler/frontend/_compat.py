"""The private and version-dependent names of torch that the front end uses.

Each is imported when it is first needed, since Dynamo takes seconds to import. If one is missing, a user's cell is
refused, and so runs as its loop.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from .refusal import Refusal

# The names of nodes in Dynamo's graphs.
APPLY_FUNCTION, ENTER_AUTOCAST, EXIT_AUTOCAST = "autograd_function_apply", "_enter_autocast", "_exit_autocast"


class DispatchMode(TorchDispatchMode):
    """torch's dispatch mode, which is documented although its module is private."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # otherwise the first operator imports Dynamo, only to switch it off


def without_dispatch_modes() -> AbstractContextManager[Any]:
    return _disable_current_modes()


def written_arguments(op: Any) -> list[int]:
    """The positions of the arguments that an ATen operator changes."""
    aliases = [argument.alias_info for argument in op._schema.arguments]
    return [position for position, alias in enumerate(aliases) if alias is not None and alias.is_write]


def named_arguments(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """An ATen operator's arguments by name, with its defaults."""
    declared = op._schema.arguments
    defaults = {argument.name: argument.default_value for argument in declared}
    return defaults | {argument.name: given for argument, given in zip(declared, args, strict=False)} | kwargs


@contextmanager
def _or_refusal() -> Iterator[None]:
    try:
        yield
    except (ImportError, AttributeError) as error:
        raise Refusal(f"this version of torch lacks a part that capturing a cell needs ({error})") from error


def fake_tensors() -> tuple[AbstractContextManager[Any], tuple[type[Exception], ...]]:
    """A mode in which tensors have no data, and the errors of operators that need some."""
    with _or_refusal():
        from torch._subclasses import fake_tensor

        errors = fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException
        return fake_tensor.FakeTensorMode(allow_non_fake_inputs=True), errors


def dynamo_settings(recompile_limit: int) -> AbstractContextManager[Any]:
    """Dynamo then sees a hook that is added to a module later, keeps a graph whole under DDP, and hides no error."""
    with _or_refusal():
        from torch._dynamo import config

        return config.patch(
            skip_nnmodule_hook_guards=False, optimize_ddp=False, suppress_errors=False, recompile_limit=recompile_limit
        )


def dynamo_error() -> type[Exception]:
    with _or_refusal():
        from torch._dynamo.exc import TorchDynamoException

        return TorchDynamoException


def side_effect() -> str:
    """What the function that Dynamo is compiling does besides computing tensors, if anything. A backend may ask."""
    with _or_refusal():
        from torch._dynamo.symbolic_convert import InstructionTranslator
        from torch._dynamo.variables.base import AttributeMutationExisting, ValueMutationExisting

        output = InstructionTranslator.current_tx().output
        effects = output.side_effects
        for variable in effects._get_modified_vars():
            if isinstance(variable.mutation_type, (AttributeMutationExisting, ValueMutationExisting)):
                names = list(effects.store_attr_mutations.get(variable, ()))
                return f"assigns to `{names[0]}`" if names else "changes a container that outlives the step"
        if effects.tensor_hooks or output.backward_state:
            return "registers a hook"
        return "draws from Python's `random`" if output.random_calls else ""


def call_with_graph() -> Callable[..., Any] | None:
    """Under torch.compile, `call(wrapper, function, *args)` becomes `wrapper(the function's graph)(*its tensors)`."""
    try:
        from torch._higher_order_ops.wrap import dynamo_bypassing_wrapper
    except ImportError:
        return None
    return dynamo_bypassing_wrapper
