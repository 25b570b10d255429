"""Runs the graph that Dynamo captured on fake tensors, to record it in ATen's operators.

The fake tensors are on the real device, so autocast and dtype promotion do exactly what they do in the loop.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx

from .... import _compat
from .. import trees
from ..refusal import Refusal, summary
from . import graph
from .decompositions import FUNCTIONS
from .gradients import GradientRecorder
from .graph import Graph, Kind, Row
from .schedule import Schedule

FRAME = re.compile(r'File "(.+)", line (\d+), in .*\n(?:    (.+))?')
LIBRARIES = (str(Path(torch.__file__).parent), str(Path(__file__).parents[3]))
PROTECTED = {
    Kind.FIXED: "a parameter, buffer or captured tensor",
    Kind.SEQUENCE: "its input",
    Kind.RECURRENT: "its state",
}


def users_line(stack_trace: str) -> str:
    """The innermost frame of a formatted stack that is neither torch's nor ours, or else the innermost of torch's."""
    frames = [frame for frame in FRAME.findall(stack_trace) if not frame[0].startswith(LIBRARIES[1])]
    frames = [frame for frame in frames if not frame[0].startswith(LIBRARIES[0])] or frames
    if not frames:
        return ""
    file, number, code = frames[-1]
    return f"{file}:{number}" + (f" ({code.strip()})" if code else "")


@contextmanager
def isolated_autograd(grad_mode: bool) -> Iterator[None]:
    """The caller may be in inference mode, detect anomalies, or be in a checkpoint that counts the saved tensors."""
    unchanged = torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor, lambda tensor: tensor)
    with (
        torch.inference_mode(False),
        torch.set_grad_enabled(grad_mode),
        torch.autograd.set_detect_anomaly(False),
        unchanged if _compat.autograd.may_hook_saved_tensors() else nullcontext(),
    ):
        yield


def record(module: fx.GraphModule, inputs: Sequence[Row], states: Sequence[Row], captured: Sequence[Any]) -> Graph:
    """The graph of `module(*inputs, *states, *captured)`, which returns its outputs and its new states."""
    fake_mode, needs_data = _compat.dynamo.fake_tensors()
    recorder = GradientRecorder()

    def argument(tensor: Tensor, kind: Kind) -> Tensor:
        recorder.bind(tensor, graph.argument(tensor, kind, tensor.requires_grad), PROTECTED[kind])
        return tensor

    def row_stand_in(row: Row, kind: Kind) -> Tensor:
        shape, dtype, device = row
        leaf = torch.empty(shape, dtype=dtype, device=device, requires_grad=graph.has_gradient(dtype))
        return argument(leaf.clone(), kind)

    def captured_stand_in(given: Any) -> Any:
        if not isinstance(given, Tensor):
            return given
        if given.layout != torch.strided or hasattr(given, "__tensor_flatten__"):
            raise Refusal(f"the cell reads a {type(given).__name__} of layout {given.layout}, not a plain tensor")
        shape, strides = ([int(size) for size in sizes] for sizes in (given.shape, given.stride()))
        leaf = torch.empty_strided(shape, strides, dtype=given.dtype, device=given.device)
        # Autocast would keep its cast of a leaf.
        return argument(leaf.requires_grad_(given.requires_grad and torch.is_grad_enabled())[...], Kind.FIXED)

    with isolated_autograd(torch.is_grad_enabled()), _compat.dynamo.restoring_attention_backends(), fake_mode:
        arguments = [
            [row_stand_in(row, Kind.SEQUENCE) for row in inputs],
            [row_stand_in(row, Kind.RECURRENT) for row in states],
            [captured_stand_in(given) for given in captured],
        ]
        with recorder:
            results = _run(module, trees.leaves(arguments), recorder, needs_data)
        values: Any = [[recorder.value_of(x) for x in xs if isinstance(x, Tensor)] for xs in (*arguments, *results)]
        step = Graph._make([*values, frozenset(recorder.read_by_backward), tuple(recorder.checks)])
        _rehearse(step)
    return step


def _run(module: fx.GraphModule, tensors: list[Any], recorder: GradientRecorder, needs_data: Any) -> Any:
    interpreter = fx.Interpreter(module)
    interpreter.args_iter = iter(tensors)
    exits = []  # of the contexts that the cell has entered, and which a refusal must not leave open
    is_tracking = torch.is_grad_enabled()
    token = graph.current_line.set("")
    try:
        for node in module.graph.nodes:
            graph.current_line.set(users_line(node.meta.get("stack_trace") or "") or graph.current_line.get())
            name = getattr(node.target, "__name__", str(node.target))
            args, kwargs = interpreter.fetch_args_kwargs_from_env(node)
            if name == _compat.dynamo.APPLY_FUNCTION:
                if _compat.dynamo.is_tensor_hook(args[0]):
                    raise Refusal("the cell calls register_hook")
            elif getattr(node.target, "namespace", "") == "higher_order" and name != _compat.dynamo.APPLY_NONSTRICT:
                raise Refusal(f"{name} cannot run inside the kernels")
            elif name in _compat.dynamo.ENTER_DIFFERENTIATION:
                raise Refusal("the cell differentiates a function itself, with torch.func or in forward mode")
            elif name == _compat.dynamo.SET_GRAD_ENABLED and args[0] and not is_tracking:
                raise Refusal("the cell enables gradients, which its caller has disabled")
            elif name in ("detach_", "requires_grad_"):  # Autograd handles these, so the recorder would miss them.
                raise Refusal(f"{name} changes in place whether a tensor has a gradient")
            definition = FUNCTIONS.get(node.target) or _compat.dynamo.definition_for_autograd(node.target)
            result = interpreter.env[node] = definition(*args, **kwargs) if definition else interpreter.run_node(node)
            if name in _compat.dynamo.ENTERS:
                exits.append(functools.partial(_compat.dynamo.ENTERS[name], result))
            elif name in _compat.dynamo.EXITS:
                exits.pop()
        for tensor in trees.leaves(result):
            recorder.settled(tensor)
        recorder.refuse_what_is_unseen()
    except needs_data as error:
        raise Refusal(f"the result of {name} depends on a tensor's data", graph.current_line.get()) from error
    except Refusal as refusal:
        refusal.line = refusal.line or graph.current_line.get()
        raise
    except Exception as error:  # Code that Dynamo has not entered may do anything with a tensor that has no data.
        raise Refusal(f"{name} raises {summary(error)} while it is recorded", graph.current_line.get()) from error
    finally:
        graph.current_line.reset(token)
        for leave in reversed(exits):
            leave()
    return result


def _rehearse(step: Graph) -> None:
    """Refuses an operator that `torch.vmap` cannot run for all steps at once."""
    for value in graph.ancestors([*step.outputs, *step.new_states, *(info for info, _ in step.checks)]):
        if value.kind != Kind.FIXED and not isinstance(value.op, str) and not graph.is_pointwise(value):
            tensors = {
                x: torch.empty((2, *x.shape)[x.kind == Kind.FIXED :], dtype=x.dtype, device=x.device)
                for x in value.operands
            }
            try:
                with torch.autocast(value.device.type, enabled=False):
                    Schedule([value], tensors).run(tensors, 2)
            except (RuntimeError, ValueError) as error:
                raise Refusal(
                    f"{value.name} cannot run for all steps at once ({summary(error)})", value.line
                ) from error
