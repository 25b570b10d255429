"""`Group`, which adds built-in models to the registry. It has a method for each kind of model that recurs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import nn

from fastrnn_bench.models import registry, requirements
from fastrnn_bench.models.building import compiled, fused_model, loop_model, module_model, script
from fastrnn_bench.models.definition import ModelDef
from fastrnn_bench.models.loops.stack import Layer
from fastrnn_bench.models.problem import Problem
from fastrnn_bench.models.registry import Creator, Model, Requirement
from fastrnn_bench.models.rivals.cudnn import cudnn_model
from fastrnn_bench.models.rivals.cudnn_api import ALGORITHMS
from fastrnn_bench.models.workloads.workload import Workload


@dataclass(frozen=True)
class Group:
    """In each method, `summary` is the model's line in `bench list`, and `traits` are further fields of `Model`."""

    name: str
    on_request: bool = False

    def contender(
        self, name: str, workload: Workload, requirement: Requirement = requirements.nothing, **traits: Any
    ) -> Callable[[Creator], Creator]:
        """Adds the decorated creator. Its docstring is the summary."""

        def add(create: Creator) -> Creator:
            self.add(name, workload, registry.summary_of(create), create, requirement, **traits)
            return create

        return add

    def add(
        self, name: str, workload: Workload, summary: str, create: Creator, requirement: Requirement, **traits: Any
    ) -> None:
        model = Model(name, self.name, workload, summary, create, requirement, on_request=self.on_request, **traits)
        registry.add(model)

    def torch_module(self, name: str, workload: Workload, summary: str, module_class: Callable[..., nn.Module]) -> None:
        self.add(name, workload, summary, partial(module_model, module_class=module_class), requirements.nothing)

    def best_of_cudnn(self, name: str, workload: Workload) -> None:
        creators = {f"cudnn-{one}": partial(cudnn_model, cell=workload.name, algorithm=one) for one in ALGORITHMS}
        backend, create = next(iter(creators.items()))
        summary = "The fastest of cuDNN's four algorithms that passes the check."
        self.add(name, workload, summary, create, requirements.cudnn, backend=backend, alternatives=creators)

    def fused(
        self, name: str, workload: Workload, summary: str, class_name: str, layout: str = "", **options: Any
    ) -> None:
        """The module of fastrnn_kernels with that name and those options."""
        create = partial(fused_model, class_name=class_name, **options)
        self.add(name, workload, summary, create, requirements.triton, seeded_zoneout=True, layout=layout)

    def scripted(self, name: str, workload: Workload, summary: str, layer: Layer, named: bool = False) -> None:
        """A loop in TorchScript. `named` means the same as for `loop_model`."""
        create = partial(loop_model, make_layer=partial(script, layer), named=named)
        self.add(name, workload, summary, create, requirements.torchscript)

    def scripted_baseline(self, name: str, workload: Workload, summary: str, make_layer: Callable[..., Layer]) -> None:
        """A loop in TorchScript, and the model that replaces it on a torch without TorchScript.

        That is the same loop in Python, with its cell under torch.compile. Its name has "compile" in place of "jit".
        """

        def replacement(problem: Problem) -> ModelDef:
            layer = make_layer(wrap=compiled)
            return loop_model(problem, lambda: layer, named=True)

        self.scripted(name, workload, summary, make_layer(), named=True)
        summary = f"The loop of {name}, with its cell under torch.compile."
        self.add(name.replace("jit", "compile"), workload, summary, replacement, requirements.inductor, replaces=name)
