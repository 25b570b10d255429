"""The `cnn` group: torchvision's ResNets, untrained and in training mode."""

from functools import partial

import torch

from fastrnn_bench import _compat
from fastrnn_bench.models import requirements
from fastrnn_bench.models.definition import ModelDef, Unsupported
from fastrnn_bench.models.families.group import Group
from fastrnn_bench.models.problem import Problem
from fastrnn_bench.models.workloads.resnets import RESNET18, RESNET50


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


group = Group("cnn")
for workload, title in (RESNET18, "ResNet-18"), (RESNET50, "ResNet-50"):
    name = workload.name
    eager, traced = partial(_resnet, name=name, traced=False), partial(_resnet, name=name, traced=True)
    group.add(name, workload, f"torchvision's {title}.", eager, requirements.torchvision)
    group.add(f"{name}_jit", workload, f"{name} after torch.jit.trace.", traced, requirements.traced_torchvision)
