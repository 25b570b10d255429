"""The `cnn` group: torchvision's ResNets, untrained and in training mode."""

import torch

from fastrnn_bench import _compat
from fastrnn_bench.models import requirements
from fastrnn_bench.models.definition import ModelDef, Unsupported
from fastrnn_bench.models.problem import Problem
from fastrnn_bench.models.registry import contender
from fastrnn_bench.models.workloads.resnets import RESNET18, RESNET50


@contender("resnet18", "cnn", RESNET18, requirements.torchvision)
def resnet18(problem: Problem) -> ModelDef:
    """torchvision's ResNet-18."""
    return _resnet(problem, "resnet18", traced=False)


@contender("resnet18_jit", "cnn", RESNET18, requirements.traced_torchvision)
def resnet18_jit(problem: Problem) -> ModelDef:
    """resnet18 after torch.jit.trace."""
    return _resnet(problem, "resnet18", traced=True)


@contender("resnet50", "cnn", RESNET50, requirements.torchvision)
def resnet50(problem: Problem) -> ModelDef:
    """torchvision's ResNet-50."""
    return _resnet(problem, "resnet50", traced=False)


@contender("resnet50_jit", "cnn", RESNET50, requirements.traced_torchvision)
def resnet50_jit(problem: Problem) -> ModelDef:
    """resnet50 after torch.jit.trace."""
    return _resnet(problem, "resnet50", traced=True)


def _resnet(problem: Problem, name: str, traced: bool) -> ModelDef:
    if problem.layers > 1 or problem.bidirectional:
        raise Unsupported("does not support more layers or two directions")
    from torchvision.models import get_model  # type: ignore[import-untyped, import-not-found, unused-ignore]

    with problem.device:
        model = get_model(name).to(problem.dtype)
    if traced:
        model = _compat.jit_trace(model, problem.inputs)
    return ModelDef(
        inputs=problem.inputs,
        params=list(model.parameters()),
        forward=model,
        backward_setup=lambda logits: (logits, problem.grad_output),
        backward=torch.autograd.backward,
    )
