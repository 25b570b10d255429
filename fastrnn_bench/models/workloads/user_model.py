"""The workload of a model that `register_model` was given, and its two versions."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from fastrnn_bench.errors import InputError
from fastrnn_bench.models.case import Case
from fastrnn_bench.models.definition import ModelDef, Unsupported
from fastrnn_bench.models.precision import Precision
from fastrnn_bench.models.problem import CPU, ModelProblem, Problem, copy_of, sizes_of
from fastrnn_bench.models.seeding import OutputGradients, generator_states, seeded
from fastrnn_bench.models.tensors import cast_module, leaf_copy, map_tensors, tensors_in
from fastrnn_bench.models.workloads.workload import Workload

NO_GRADIENT = "no output of the model has a gradient"
# A whole model brings its own inputs, so its rows are the same whatever sizes the run has.
_NO_SIZES = {
    **dict.fromkeys(("seq_len", "batch", "input_size", "hidden_size", "layers"), 1),
    "bidirectional": False,
    "proj_size": 0,
}


def workload(name: str, factory: Callable[[], Any]) -> Workload:
    return Workload(
        name=name,
        outputs=(),
        make_problem=partial(_make_problem, name, factory),
        inspect=_inspect,
        reference=as_it_is,
        is_whole_model=True,
        baseline=f"{name}_torch",
        fixed_sizes=_NO_SIZES,
    )


def model_and_inputs(built: Any, function: str) -> tuple[nn.Module, Any]:
    """Checks what the user's function returned."""
    if not (isinstance(built, tuple) and len(built) == 2 and isinstance(built[0], nn.Module)):
        raise InputError(f"{function} must return (model, inputs), where the model is an nn.Module")
    return built[0], built[1]


def arguments(inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(inputs, Tensor | PackedSequence):
        return (inputs,), {}
    if isinstance(inputs, Mapping):
        return (), dict(inputs)
    if isinstance(inputs, tuple):
        return inputs, {}
    raise InputError(f"inputs must be a tuple of forward's arguments, or a dict of them, not a {type(inputs).__name__}")


def as_it_is(problem: ModelProblem) -> ModelDef:
    """The model as it is."""
    return _definition(problem, build_model(problem))


def converted(problem: ModelProblem) -> ModelDef:
    """The model after fastrnn_kernels.convert."""
    import fastrnn_kernels  # imports triton, which only this model should have to wait for

    return _definition(problem, fastrnn_kernels.convert(build_model(problem)))


def build_model(problem: ModelProblem) -> nn.Module:
    """A copy of the model, with the problem's dtype and device."""
    return with_flat_weights(cast_module(leaf_copy(problem.model), problem.dtype, problem.device))


def with_flat_weights(model: nn.Module) -> nn.Module:
    """cuDNN would pay at every call for the scattered weights of a copy."""
    for module in model.modules():
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters()
    return model


def without_dropout_between_layers(model: nn.Module) -> nn.Module:
    """cuDNN and the kernels draw different masks there."""
    for module in model.modules():
        if isinstance(module, nn.RNNBase):
            module.dropout = 0.0
    return model


def _definition(problem: ModelProblem, model: nn.Module) -> ModelDef:
    gradients_of = OutputGradients()
    model.train()

    def forward(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if model.training != torch.is_grad_enabled():
            model.train(torch.is_grad_enabled())
        if not problem.restarts:
            return model(*args, **kwargs)
        fresh = without_dropout_between_layers(leaf_copy(model, shared=list(model.parameters())))
        with seeded(problem.device):
            return fresh(*args, **kwargs)

    def backward_setup(result: Any) -> tuple[list[Tensor], list[Tensor]]:
        if not (outputs := [output for output in tensors_in(result) if output.requires_grad]):
            raise Unsupported(NO_GRADIENT)
        return outputs, gradients_of(outputs)

    params = [param for param in model.parameters() if param.requires_grad]
    return ModelDef(problem.inputs, params, forward, backward_setup, torch.autograd.backward)


def _make_problem(name: str, factory: Callable[[], Any], case: Case) -> Problem:
    on_gpu = torch.cuda.is_initialized()
    with seeded(torch.device("cuda", torch.cuda.current_device()) if on_gpu else CPU, case.seed):
        try:
            model, inputs = model_and_inputs(factory(), f"the function of {name!r}")
        except NotImplementedError as error:
            raise Unsupported(str(error) or "cannot run here") from error
    gpus = (tensor.device for tensor in (*model.parameters(), *model.buffers()) if tensor.is_cuda)
    return ModelProblem(
        **sizes_of(case),
        device=next(gpus, CPU),
        weights={},
        inputs=arguments(inputs if case.input_grad else map_tensors(Tensor.detach, inputs)),
        grad_output=(),
        model=model,
    )


def _inspect(problem: ModelProblem, precision: Precision) -> Problem:
    return replace(problem, repeats=all(_repeats(problem, precision, training) for training in (True, False)))


def _repeats(problem: ModelProblem, precision: Precision, training: bool) -> bool:
    """Whether two calls draw no random numbers, and give the same results."""
    model = as_it_is(copy_of(problem, problem.dtype, problem.device))
    forward, before = precision.wrap(model.forward, problem.device), generator_states(problem.device)
    try:
        with torch.set_grad_enabled(training):
            first, second = ([t.detach().clone() for t in tensors_in(forward(*model.inputs))] for _ in range(2))
    except Exception:  # the model may be meant for only one of the two modes, and the rows of the other report this
        return True
    is_same = len(first) == len(second) and all(map(torch.equal, first, second))
    return is_same and generator_states(problem.device) == before
