"""The correctness check: measures each tensor's error against fp64, and compares it with a measured tolerance."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fastrnn_bench.measure.worker.harness import Gradients, ModelHarness
from fastrnn_bench.models.case import Case
from fastrnn_bench.models.definition import ModelDef
from fastrnn_bench.models.precision import PRECISIONS, Precision
from fastrnn_bench.models.problem import Problem, ScanProblem, copy_of, is_spiking, without_randomness
from fastrnn_bench.models.tensors import named_tensors, tensors_in
from fastrnn_bench.models.workloads.thresholds import only_decided
from fastrnn_bench.models.workloads.workload import Workload
from fastrnn_bench.results.schema import Finding
from fastrnn_bench.results.stats import Outcome

ERROR_FACTOR = 4  # a model may have this many times the error of the reference loop at the same precision
THRESHOLD_FACTOR = 1.5  # it may also be off by this many times the effect of crossing every threshold that is close
SPIKE_MARGIN_FACTOR = 4  # times the minimum tolerance: how close to its threshold a neuron may fire or not
WEAK_TOLERANCE = 0.5  # a check that lets an error of this size pass says little, and its row gets a note

UNCHECKED = "unchecked: there is no reference for it, so it only has to be finite"
_NOT_FINITE = "holds NaN or infinity"

Tensors = dict[str, Tensor]
Experiment = Callable[[ModelHarness], Tensors]


class GroundTruth:
    """The tensors that an experiment gives on a workload's reference loop in fp64, and a tolerance for each."""

    def __init__(
        self, workload: Workload, problem: Problem, precision: Precision, experiment: Experiment, min_tolerance: float
    ) -> None:
        def run(reference: Callable[[Problem], ModelDef], at: Precision | None = None) -> Tensors:
            copy = copy_of(problem, at.dtype if at else torch.float64, problem.device)
            tensors = experiment(ModelHarness(reference(copy), copy, at, autograd=True))
            return {name: tensor.detach() for name, tensor in tensors.items()}

        assert workload.reference is not None, "callers check that there is one"
        self._exact, rounded = run(workload.reference), run(workload.reference, precision)
        crossed = [run(variant) for variant in workload.across_thresholds(problem, precision.kink_margin)]
        self._tolerances = {}
        for name, exact in self._exact.items():
            effect_of_crossing = math.hypot(*(_relative_error(tensors[name], exact) for tensors in crossed))
            minimum = min_tolerance + THRESHOLD_FACTOR * effect_of_crossing
            error = _relative_error(rounded[name], exact)
            self._tolerances[name] = max(ERROR_FACTOR * error, minimum) if math.isfinite(error) else minimum

    def finding(self, name: str, tensor: Tensor | None) -> Finding:
        exact, finding = self._exact[name], Finding(tensor=name, tolerance=self._tolerances[name])
        if tensor is None:  # autograd gives no gradient to a tensor that the output does not depend on
            return replace(finding, defect="is missing") if exact.any() else replace(finding, error=0.0)
        if tensor.shape != exact.shape:
            return replace(finding, defect=f"has shape {tuple(tensor.shape)}, not {tuple(exact.shape)}")
        error = _relative_error(tensor, exact)
        return replace(finding, error=error) if math.isfinite(error) else replace(finding, defect=_NOT_FINITE)

    def findings(self, whole: str, names: Sequence[str], tensors: Sequence[Tensor | None]) -> list[Finding]:
        """A finding for each tensor or, if their number is wrong, one for the `whole`."""
        if len(tensors) != len(names):
            return [Finding(tensor=whole, defect=f"should hold {len(names)} tensors, not {len(tensors)}")]
        return [self.finding(name, tensor) for name, tensor in zip(names, tensors, strict=True)]


class Reference:
    """The tensors of a workload at one case, and the check of one iteration. Activate the precision first.

    The check expects a model whose dropout and zoneout rates are 0. With `zoneout` it expects that rate instead, and
    masks that are drawn from the case's seed.
    """

    def __init__(self, workload: Workload, case: Case, device: torch.device, zoneout: float = 0.0) -> None:
        self.workload, self.precision = workload, PRECISIONS[case.precision]
        self._seed, self._zoneout = case.seed, zoneout
        # Rounded to the case's dtype once, so that fp64 starts from the very values that the models get.
        problem = copy_of(workload.make_problem(case), self.precision.dtype, device)
        self._problem = workload.inspect(problem, self.precision)
        self._outputs, inputs = _names(workload, problem)
        self._input_gradients = [f"gradient of {name}" for name, tensor in inputs.items() if tensor.requires_grad]
        self._weight_gradients = [f"gradient of {name}" for name in self._problem.weights]
        self._cached_truth: GroundTruth | None = None
        self._followed_spikes: Tensor | None = None

    def problem(self) -> Problem:
        """A fresh copy of the problem, with the workload's dropout and zoneout rates."""
        return copy_of(self._problem, self._problem.dtype, self._problem.device)

    def checked_problem(self) -> Problem:
        """A fresh copy of the problem, with the rates that `check` expects."""
        return replace(without_randomness(self.problem()), zoneout=self._zoneout)

    def iterate(self, harness: ModelHarness, backward: bool) -> Any:
        """Runs an iteration that draws the same zoneout masks as the reference."""
        # Seed only when necessary: it makes cuDNN rebuild its dropout state, which would break a captured graph.
        if self._zoneout:
            torch.manual_seed(self._seed)
        return harness.iterate(backward)

    def precompute(self) -> None:
        """Computes the ground truth ahead of the first check, unless it depends on the model's spikes."""
        if self.workload.reference and not is_spiking(self._problem):
            self._ground_truth(())

    def check_finite(self, result: Any, gradients: Gradients | None) -> list[Finding]:
        """The check without a reference: the result and every parameter's gradient must be finite."""

        def finding(name: str, tensors: Sequence[Tensor | None]) -> Finding:
            if any(tensor is None for tensor in tensors):
                return Finding(tensor=name, defect="is missing")
            is_finite = all(tensor.isfinite().all() for tensor in tensors_in(tensors))
            return Finding(tensor=name, defect="" if is_finite else _NOT_FINITE)

        findings = [finding("the result", list(tensors_in(result)))]
        return findings if gradients is None else [*findings, finding("a gradient of params", gradients.params)]

    def check(self, result: Any, gradients: Gradients | None, autograd: bool = True) -> list[Finding]:
        """A finding for each tensor of a forward's result, and for each gradient if they are given."""
        if self.workload.reference is None:
            return self.check_finite(result, gradients)
        outputs = self._compared(result)
        truth = self._ground_truth(outputs)
        findings = truth.findings("the result", self._outputs, outputs)
        if gradients is not None:
            findings += truth.findings("params", self._weight_gradients, gradients.params)
            findings += truth.findings("the inputs", self._input_gradients, gradients.inputs)
        return findings

    def _compared(self, result: Any) -> list[Tensor]:
        """A result's tensors. A step with jumps is compared only up to each row's first close call."""
        if not (isinstance(self._problem, ScanProblem) and isinstance(result, tuple | list) and len(result) == 2):
            return list(tensors_in(result))
        ys, states = (list(named_tensors(part, "").values()) for part in result)
        if (decided := self._problem.decided) is None:
            return ys + states
        return [only_decided(y, decided) for y in ys] + [only_decided(state, decided[-1]) for state in states]

    def _ground_truth(self, outputs: Sequence[Tensor]) -> GroundTruth:
        """All models share one ground truth, except those of a spiking cell.

        Rounding decides whether a neuron at its threshold fires, and that spike changes everything after it. So in
        such cases the reference fires where the model did, and all else can be compared as closely as usual.
        """
        if is_spiking(self._problem) and outputs and outputs[0].shape == self._problem.grad_output.shape:
            spikes = outputs[0].detach().to(self._problem.device) > 0.5
            if self._followed_spikes is None or not torch.equal(spikes, self._followed_spikes):
                self._cached_truth, self._followed_spikes = None, spikes
        if self._cached_truth is None:
            problem, min_tolerance = self.checked_problem(), self.precision.min_tolerance
            if is_spiking(problem):
                problem = replace(
                    problem, spikes=self._followed_spikes, spike_margin=SPIKE_MARGIN_FACTOR * min_tolerance
                )
            self._cached_truth = GroundTruth(self.workload, problem, self.precision, self._tensors_of, min_tolerance)
        return self._cached_truth

    def _tensors_of(self, harness: ModelHarness) -> Tensors:
        """Runs an iteration of the reference, and names its results and gradients."""
        result = self.iterate(harness, backward=True)
        leaves = [
            *(tensor for tensor in tensors_in(harness.definition.inputs) if tensor.requires_grad),
            *harness.params,
        ]
        gradients = [torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for leaf in leaves]
        names = [*self._outputs, *self._input_gradients, *self._weight_gradients]
        return dict(zip(names, [*self._compared(result), *gradients], strict=True))


def _names(workload: Workload, problem: Problem) -> tuple[Sequence[str], dict[str, Tensor]]:
    """The names of a result's tensors, and the input tensors by name, in the order of `tensors_in`."""
    if isinstance(problem, ScanProblem):
        xs, state = problem.inputs
        outputs = [*named_tensors(problem.grad_output, "y"), *named_tensors(state, "state")]
        inputs = named_tensors(xs, "x") | named_tensors(state, "initial state")
        names = {id(tensor): name for name, tensor in inputs.items()}
        return outputs, {names[id(tensor)]: tensor for tensor in tensors_in(problem.inputs)}
    initial = [f"{name}0" for name in workload.outputs if name != "y"]
    return workload.outputs, dict(zip(["x", *initial], tensors_in(problem.inputs), strict=False))


def to_outcome(findings: Sequence[Finding], backend: str) -> Outcome:
    """The status `ok` or `wrong`, and the largest error. There is no largest error if any could not be measured."""
    errors = [finding.error for finding in findings if finding.error is not None]
    rel_error = None if any(finding.defect for finding in findings) else max(errors, default=None)
    if failures := [finding for finding in findings if not finding.passed]:
        message = str(failures[0]) + (f", and {len(failures) - 1} more" if len(failures) > 1 else "")
        return Outcome(status="wrong", message=message, backend=backend, rel_error=rel_error)
    message = _weak_check_note(findings) if errors else UNCHECKED
    return Outcome(status="ok", message=message, backend=backend, rel_error=rel_error)


def _weak_check_note(findings: Sequence[Finding]) -> str:
    tolerance, tensor = max((finding.tolerance or 0, finding.tensor) for finding in findings)
    if tolerance < WEAK_TOLERANCE:
        return ""
    return f"weakly checked: rounding changes {tensor} so much that its tolerance is {tolerance:.2g}"


def _relative_error(tensor: Tensor, exact: Tensor) -> float:
    exact = exact if exact.is_complex() else exact.double()  # a state may be an integer
    difference = (tensor.detach().to(exact) - exact).norm()
    return (difference / exact.norm().clamp_min(torch.finfo(torch.float32).tiny)).item()
