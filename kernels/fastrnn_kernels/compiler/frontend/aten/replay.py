"""Runs the graph that Dynamo captured on fake tensors, to record it in ATen's operators.

The fake tensors are on the real device, so autocast and dtype promotion do exactly what they do in the loop.
"""

from __future__ import annotations

import operator
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx

from .... import _compat
from .. import trees
from ..refusal import Refusal
from . import graph
from .graph import Backward, Graph, Kind, Row, Value
from .recorder import Recorder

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
        unchanged,
    ):
        yield


def record(module: fx.GraphModule, inputs: Sequence[Row], states: Sequence[Row], captured: Sequence[Any]) -> Graph:
    """The graph of `module(*inputs, *states, *captured)`, which returns its outputs and its new states."""
    fake_mode, needs_data = _compat.dynamo.fake_tensors()
    recorder = Recorder()
    grad_mode = torch.is_grad_enabled()

    def argument(tensor: Tensor, kind: Kind, requires_grad: bool) -> Tensor:
        recorder.bind(tensor, graph.argument(tensor, kind, grad_mode and requires_grad), PROTECTED[kind])
        return tensor

    def row_stand_in(row: Row, kind: Kind) -> Tensor:
        shape, dtype, device = row
        return argument(torch.empty(shape, dtype=dtype, device=device), kind, dtype.is_floating_point)

    def captured_stand_in(given: Any) -> Any:
        if not isinstance(given, Tensor):
            return given
        if given.layout != torch.strided or hasattr(given, "__tensor_flatten__"):
            raise Refusal(f"the cell reads a {type(given).__name__} of layout {given.layout}, not a plain tensor")
        shape, strides = ([int(size) for size in sizes] for sizes in (given.shape, given.stride()))
        tensor = torch.empty_strided(shape, strides, dtype=given.dtype, device=given.device)
        return argument(tensor, Kind.FIXED, given.requires_grad)

    with isolated_autograd(grad_mode), fake_mode:
        arguments = [
            [row_stand_in(row, Kind.SEQUENCE) for row in inputs],
            [row_stand_in(row, Kind.RECURRENT) for row in states],
            [captured_stand_in(given) for given in captured],
        ]
        with recorder:
            results = _run(module, trees.leaves(arguments), recorder, needs_data)
    return Graph(*([recorder.value_of(x) for x in group if isinstance(x, Tensor)] for group in (*arguments, *results)))


def _run(module: fx.GraphModule, tensors: list[Any], recorder: Recorder, needs_data: Any) -> Any:
    interpreter = fx.Interpreter(module)
    interpreter.args_iter = iter(tensors)
    autocasts = []  # that the cell has entered, and which a refusal must not leave open
    token = graph.current_line.set("")
    try:
        for node in module.graph.nodes:
            graph.current_line.set(users_line(node.meta.get("stack_trace") or ""))
            name = getattr(node.target, "__name__", str(node.target))
            if name == _compat.dynamo.APPLY_FUNCTION:
                result = _apply_function(node, interpreter.fetch_args_kwargs_from_env(node), recorder)
            elif getattr(node.target, "namespace", "") == "higher_order":
                raise Refusal(f"{name} cannot run inside the kernels")
            elif name in ("detach_", "requires_grad_"):  # Autograd handles these, so the recorder would miss them.
                raise Refusal(f"{name} changes in place whether a tensor has a gradient")
            else:
                result = interpreter.run_node(node)
            if name == _compat.dynamo.ENTER_AUTOCAST:
                autocasts.append(result)
            elif name == _compat.dynamo.EXIT_AUTOCAST:
                autocasts.pop()
            interpreter.env[node] = result
    except needs_data as error:
        raise Refusal(f"the result of {name} depends on a tensor's data", graph.current_line.get()) from error
    except Refusal as refusal:
        refusal.line = refusal.line or graph.current_line.get()
        raise
    finally:
        graph.current_line.reset(token)
        for autocast in reversed(autocasts):
            autocast.__exit__(None, None, None)
    return result


def _apply_function(node: fx.Node, call: tuple[Any, Any], recorder: Recorder) -> list[Any]:
    """Records both passes of an autograd.Function, on leaves of their own so that autograd runs nothing else."""
    inputs: list[tuple[Value, Tensor]] = []

    def as_leaf(given: Any) -> Any:
        if not isinstance(given, Tensor):
            return given
        value = recorder.value_of(given)
        leaf = torch.empty_like(given, requires_grad=value.differentiable)
        recorder.bind(leaf, value, "an input of an autograd.Function")
        if value.differentiable:
            inputs.append((value, leaf))
        return leaf

    arguments = [as_leaf(given) for given in call[0]]
    takes_state = any(value.op == "argument" and value.kind == Kind.RECURRENT for value, _ in inputs)
    if takes_state and _compat.dynamo.is_tensor_hook(
        arguments[0]
    ):  # which would also act on the previous step's output
        raise Refusal("register_hook is called on the state that enters the step")
    assert callable(node.target)
    results = list(node.target(*arguments, **call[1]))
    used = [user.args[1] for user in node.users if user.target is operator.getitem and user.users]
    differentiable = {i for i in used if isinstance(i, int) and getattr(results[i], "requires_grad", False)}
    if len(differentiable) > 1:
        raise Refusal("an autograd.Function has several outputs that need a gradient")
    for position in differentiable:
        value = _with_backward(results[position], inputs, recorder)
        results[position] = torch.empty_like(results[position])
        recorder.bind(results[position], value)
    return results


def _with_backward(result: Tensor, inputs: list[tuple[Value, Tensor]], recorder: Recorder) -> Value:
    value = recorder.value_of(result)
    kind = max(value.kind, *(given.kind for given, _ in inputs))
    cotangent = Value("cotangent", (), value.shape, value.dtype, value.device, kind)
    arriving = torch.empty_like(result)
    recorder.bind(arriving, cotangent)
    recorder.in_backward = True
    with torch.autograd.set_multithreading_enabled(False):
        found = torch.autograd.grad(
            result, [leaf for _, leaf in inputs], arriving, allow_unused=True, create_graph=True
        )
    recorder.in_backward = False
    reached = [(given, tensor) for (given, _), tensor in zip(inputs, found, strict=True) if tensor is not None]
    gradients = tuple(recorder.value_of(tensor) for _, tensor in reached)

    dependent = graph.descendants([cotangent], gradients)
    # What is made of a saved result is made in the backward pass, where a second derivative can follow it.
    computed = dependent | (graph.descendants([value], gradients) - {value})
    read = [operand for step in graph.ancestors(gradients) if step in computed for operand in step.operands]
    saved = [x for x in (*read, *gradients) if x not in computed]
    args = value, tuple(given for given, _ in reached), tuple(dict.fromkeys(saved))
    custom = graph.derive("custom", args, value.shape)
    if custom.kind == Kind.FIXED and not _is_linear(dependent, gradients):
        raise Refusal("an autograd.Function of parameters alone has a backward that is not linear in the gradient")
    cotangent.kind = custom.kind
    for step in dependent:
        step.kind = custom.kind
    custom.backward = Backward(cotangent, gradients)
    return custom


def _is_linear(dependent: set[Value], gradients: tuple[Value, ...]) -> bool:
    """Only then is one backward pass over the sum of all steps' gradients the same as one pass for each step."""

    def is_linear_or_zero(given: Any) -> bool:
        if isinstance(given, Value):
            return given in dependent or (given.op == "full" and given.args == (0,))
        return given == 0

    def is_linear(value: Value) -> bool:
        linear = [isinstance(given, Value) and given in dependent for given in value.args]
        if value.name in (*graph.VIEWS, "cotangent", "neg", "sum", "mean"):
            return True
        if value.name == "cast":
            return value.dtype.is_floating_point
        if value.name in ("mul", "mm"):
            return sum(linear) == 1
        if value.name == "div":
            return not linear[1] and not value.kwargs.get("rounding_mode")
        terms = {"add": value.args, "sub": value.args, "where": value.args[1:], "masked_fill": value.args[::2]}
        return value.name in terms and all(map(is_linear_or_zero, terms[value.name]))

    return all(map(is_linear, dependent)) and all(map(is_linear_or_zero, gradients))
