"""The correctness check: each tensor's error against fp64, beside the error that it is allowed."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from fastrnn_bench.measure.worker.harness import Gradients, ModelHarness, tensors_in
from fastrnn_bench.models.case import Case
from fastrnn_bench.models.definition import ModelDef
from fastrnn_bench.models.functions.function import Function
from fastrnn_bench.models.precision import PRECISIONS, Precision
from fastrnn_bench.models.problem import Problem, copy_of, without_randomness
from fastrnn_bench.results.schema import Finding
from fastrnn_bench.results.stats import Outcome

SLACK = 4  # times the plain loop's error
KINK_SLACK = 1.5  # times what a gradient moves when every unit near a kink falls on its other side

UNCHECKED = "unchecked: there is no reference for it, so it only has to be finite"

Tensors = dict[str, Tensor]
Experiment = Callable[[ModelHarness], Tensors]


class Truth:
    """What an experiment gives on a function's reference in fp64, and how far from that a model may be."""

    def __init__(
        self, function: Function, problem: Problem, precision: Precision, experiment: Experiment, floor: float
    ) -> None:
        def run(reference: Callable[[Problem], ModelDef], at: Precision | None = None) -> Tensors:
            own = copy_of(problem, at.dtype if at else torch.float64, problem.device)
            tensors = experiment(ModelHarness(reference(own), own, at, autograd=True))
            return {name: tensor.detach() for name, tensor in tensors.items()}

        assert function.reference is not None, "callers ask whether there is one"
        self._exact, plain = run(function.reference), run(function.reference, precision)
        across = run(function.across_kinks(precision.blur)) if function.across_kinks else None
        self._tolerances = {}
        for name, exact in self._exact.items():
            least = floor + (KINK_SLACK * _relative_error(across[name], exact) if across else 0)
            error = _relative_error(plain[name], exact)
            self._tolerances[name] = max(SLACK * error, least) if math.isfinite(error) else least

    def finding(self, name: str, tensor: Tensor | None) -> Finding:
        exact, finding = self._exact[name], Finding(tensor=name, tolerance=self._tolerances[name])
        if tensor is None:
            return replace(finding, defect="is missing")
        if tensor.shape != exact.shape:
            return replace(finding, defect=f"has shape {tuple(tensor.shape)}, not {tuple(exact.shape)}")
        error = _relative_error(tensor, exact)
        return replace(finding, error=error) if math.isfinite(error) else _finite(finding, False)


class Reference:
    """A function at one case: its tensors, and the check of one iteration. Activate the precision first.

    The check is of a model whose rates are 0. With `zoneout` it is of one with that rate, under the case's seed.
    """

    def __init__(self, function: Function, case: Case, device: torch.device, zoneout: float = 0.0) -> None:
        self.function, self.precision = function, PRECISIONS[case.precision]
        self._seed, self._zoneout = case.seed, zoneout
        # Rounded to the case's dtype once, so that fp64 starts from the very values that the models get.
        self._problem = copy_of(function.draw(case), self.precision.dtype, device)
        names = ["x", *(f"{state}0" for state in function.outputs if state != "y")]
        inputs = zip(names, tensors_in(self._problem.inputs), strict=False)
        self._input_gradients = [f"gradient of {name}" for name, tensor in inputs if tensor.requires_grad]
        self._weight_gradients = [f"gradient of {name}" for name in self._problem.weights]

    def problem(self) -> Problem:
        """A fresh copy, with the function's own rates."""
        return copy_of(self._problem, self._problem.dtype, self._problem.device)

    def checked_problem(self) -> Problem:
        """A fresh copy, with the rates that `check` is for."""
        return replace(without_randomness(self.problem()), zoneout=self._zoneout)

    def iterate(self, subject: ModelHarness, backward: bool) -> Any:
        """An iteration that draws the same masks as any other."""
        if self._zoneout:  # seeding also makes cuDNN set up its dropout again, which a capture would not survive
            torch.manual_seed(self._seed)
        return subject.iterate(backward)

    def check(self, result: Any, gradients: Gradients | None) -> list[Finding]:
        """A finding for each tensor of a forward's result, and for each gradient if they are given."""
        if self.function.reference is None:
            return finite(result, gradients)
        findings = self._compare("the result", self.function.outputs, list(tensors_in(result)))
        if gradients is not None:
            findings += self._compare("params", self._weight_gradients, gradients.params)
            findings += self._compare("the inputs", self._input_gradients, gradients.inputs)
        return findings

    @cached_property
    def _truth(self) -> Truth:
        def one_iteration(subject: ModelHarness) -> Tensors:
            tensors = tensors_in([self.iterate(subject, backward=True), subject.gradients()])
            names = [*self.function.outputs, *self._input_gradients, *self._weight_gradients]
            return dict(zip(names, tensors, strict=True))

        return Truth(self.function, self.checked_problem(), self.precision, one_iteration, self.precision.floor)

    def _compare(self, whole: str, names: Sequence[str], tensors: Sequence[Tensor | None]) -> list[Finding]:
        if len(tensors) != len(names):
            return [Finding(tensor=whole, defect=f"should hold {len(names)} tensors, not {len(tensors)}")]
        return [self._truth.finding(name, tensor) for name, tensor in zip(names, tensors, strict=True)]


def finite(result: Any, gradients: Gradients | None) -> list[Finding]:
    """All that can be asked without a reference: a finite result, and a finite gradient for every parameter."""

    def finding(name: str, tensors: Sequence[Tensor | None]) -> Finding:
        if any(tensor is None for tensor in tensors):
            return Finding(tensor=name, defect="is missing")
        return _finite(Finding(tensor=name), all(tensor.isfinite().all() for tensor in tensors_in(tensors)))

    findings = [finding("the result", list(tensors_in(result)))]
    return findings if gradients is None else [*findings, finding("a gradient of params", gradients.params)]


def verdict(findings: Sequence[Finding], backend: str) -> Outcome:
    """`ok` or `wrong`, with the largest error, unless one could not be measured."""
    errors = [finding.error for finding in findings if finding.error is not None]
    rel_error = None if any(finding.defect for finding in findings) else max(errors, default=None)
    if faults := [finding for finding in findings if not finding.passed]:
        message = str(faults[0]) + (f", and {len(faults) - 1} more" if len(faults) > 1 else "")
        return Outcome(status="wrong", message=message, backend=backend, rel_error=rel_error)
    return Outcome(status="ok", message="" if errors else UNCHECKED, backend=backend, rel_error=rel_error)


def _finite(finding: Finding, is_finite: bool) -> Finding:
    return finding if is_finite else replace(finding, defect="holds NaN or infinity")


def _relative_error(tensor: Tensor, exact: Tensor) -> float:
    difference = (tensor.detach().to(exact) - exact).norm()
    return (difference / exact.norm().clamp_min(torch.finfo(torch.float32).tiny)).item()
