"""Runs every check of `bench verify` on one model at one case."""

from collections.abc import Iterable
from dataclasses import replace

import torch

from fastrnn_bench.measure.checks.layouts import check_layout
from fastrnn_bench.measure.checks.model_reference import make_reference
from fastrnn_bench.measure.checks.reference import Reference, to_outcome
from fastrnn_bench.measure.checks.training import check_training
from fastrnn_bench.measure.worker.built import BuiltModel
from fastrnn_bench.models.case import Case
from fastrnn_bench.models.registry import Model
from fastrnn_bench.results.schema import Finding
from fastrnn_bench.results.stats import Outcome

ZONEOUT = 0.5


def verify(model: Model, case: Case, device: torch.device) -> Outcome:
    case = replace(case, state_grad=True)
    reference = make_reference(model.workload, case, device)
    built = BuiltModel(model, reference.checked_problem(), case)
    first = _check_iteration(reference, built)
    built.finish_compiling(built.harness.has_backward)
    checks = {"iteration": _worse_of(first, _check_iteration(reference, built))}

    for_inference = BuiltModel(model, reference.checked_problem(), case, autograd=False)
    for_inference.finish_compiling(backward=False)
    checks["inference"] = reference.check(for_inference.harness.forward(), None, autograd=False)

    if model.seeded_zoneout:
        zoneout_reference = Reference(model.workload, case, device, ZONEOUT)
        checks[f"zoneout {ZONEOUT}"] = _check_iteration(
            zoneout_reference, BuiltModel(model, zoneout_reference.checked_problem(), case)
        )
    if model.layout:
        checks[f"{model.layout} layout"] = check_layout(model.layout, model, case, reference)
    # Training a model whose tensors are missing or misshapen would only raise.
    if model.workload.reference and built.harness.has_backward and not any(f.defect for f in checks["iteration"]):
        checks["training"] = check_training(model, case, device)

    findings = [replace(finding, check=check) for check, found in checks.items() for finding in found]
    return replace(to_outcome(findings, built.backend), findings=findings)


def _check_iteration(reference: Reference, built: BuiltModel) -> list[Finding]:
    harness = built.harness
    result = reference.iterate(harness, harness.has_backward)
    return reference.check(result, harness.gradients() if harness.has_backward else None)


def _worse_of(first: Iterable[Finding], later: Iterable[Finding]) -> list[Finding]:
    """For each tensor, the worse of its findings from the first call and from a call after compilation."""
    worst: dict[str, Finding] = {}
    for finding in *first, *later:
        candidates = worst.get(finding.tensor, finding), finding
        worst[finding.tensor] = max(candidates, key=lambda found: (bool(found.defect), found.error or 0))
    return list(worst.values())
