"""The check of a registered model's rows. It is the check of `bench model`, applied to the timed iteration."""

import math
import warnings
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fastrnn_bench.measure.checks.reference import Reference
from fastrnn_bench.measure.own_model.iteration import ModelCall
from fastrnn_bench.measure.worker.harness import Gradients
from fastrnn_bench.models.case import Case
from fastrnn_bench.models.problem import ModelProblem
from fastrnn_bench.models.tensors import as_fp64, tensors_in
from fastrnn_bench.models.workloads.user_model import build_model
from fastrnn_bench.models.workloads.workload import Workload
from fastrnn_bench.results.schema import Finding

if TYPE_CHECKING:
    from fastrnn_bench.measure.checks.whole_model import ModelTruth

_GRADIENTS = ("the gradient of the inputs", "the gradient of the parameters")


def make_reference(workload: Workload, case: Case, device: torch.device) -> Reference:
    return (ModelReference if workload.is_whole_model else Reference)(workload, case, device)


class ModelReference(Reference):
    def __init__(self, workload: Workload, case: Case, device: torch.device) -> None:
        super().__init__(workload, case, device)
        self._truths: dict[bool, ModelTruth] = {}  # for training and for inference

    def precompute(self) -> None:
        """The truth of a whole model depends on the phase, so it waits for the first check."""

    def check_finite(self, result: Any, gradients: Gradients | None) -> list[Finding]:
        """A whole model may leave a parameter unused, and may mask its logits with infinity."""
        parts = {"the result": result, "a gradient": gradients}
        return [Finding(tensor=name, defect="holds NaN" * _has_nan(part)) for name, part in parts.items()]

    def check(self, result: Any, gradients: Gradients | None, autograd: bool = True) -> list[Finding]:
        findings = self.check_finite(result, gradients)
        if self.workload.reference is None or not (truth := self._truth(autograd)).can_check:
            return findings
        found = [[output.detach()] for output in tensors_in(result)]
        names = [f"output {index}" for index in range(len(truth.exact) - len(_GRADIENTS) * autograd)]
        if gradients is not None:
            names += _GRADIENTS
            found += map(_zero_if_missing, gradients, truth.exact[-len(_GRADIENTS) :])
        for name, error, tolerance in zip(names, truth.errors(found, len(names)), truth.tolerances, strict=False):
            if math.isfinite(error):
                findings.append(Finding(tensor=name, error=error, tolerance=tolerance))
            else:
                findings.append(Finding(tensor=name, tolerance=tolerance, defect="is not finite, or has another shape"))
        return findings

    def _truth(self, training: bool) -> "ModelTruth":
        from fastrnn_bench.measure.checks.whole_model import ModelTruth  # only this imports triton

        if training not in self._truths:
            problem, cast = self.problem(), self.precision.autocast
            assert isinstance(problem, ModelProblem)
            args, kwargs = problem.inputs
            call = ModelCall(build_model(problem), args, kwargs, training, problem.device)
            with warnings.catch_warnings(), torch.autocast(problem.device.type, cast, enabled=cast is not None):
                warnings.filterwarnings("ignore", "revert leaves")
                self._truths[training] = ModelTruth(call, each_gradient=False)
        return self._truths[training]


def _has_nan(value: Any) -> bool:
    return any(as_fp64(tensor).isnan().any() for tensor in tensors_in(value))


def _zero_if_missing(gradients: list[Tensor | None], exact: list[Tensor]) -> list[Tensor]:
    return [torch.zeros_like(like) if found is None else found for found, like in zip(gradients, exact, strict=True)]
