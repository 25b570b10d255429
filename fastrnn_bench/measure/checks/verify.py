"""All the checks of one model at one case, for `bench verify`."""

from collections.abc import Iterable
from dataclasses import replace

import torch

from fastrnn_bench.measure.checks.layouts import check_layout
from fastrnn_bench.measure.checks.reference import Reference, verdict
from fastrnn_bench.measure.checks.training import check_training
from fastrnn_bench.measure.worker.built import Built
from fastrnn_bench.models.case import Case
from fastrnn_bench.models.registry import Model
from fastrnn_bench.results.schema import Finding
from fastrnn_bench.results.stats import Outcome

ZONEOUT = 0.5


def verify(model: Model, case: Case, device: torch.device) -> Outcome:
    case = replace(case, state_grad=True)
    reference = Reference(model.function, case, device)
    built = Built(model, reference.checked_problem(), case)
    first = _iteration(reference, built)
    built.settle(built.subject.has_backward)
    checks = {"iteration": _worse(first, _iteration(reference, built))}

    inferring = Built(model, reference.checked_problem(), case, autograd=False)
    inferring.settle(backward=False)
    checks["inference"] = reference.check(inferring.subject.forward(), None)

    if model.seeded_zoneout:
        zoned = Reference(model.function, case, device, ZONEOUT)
        checks[f"zoneout {ZONEOUT}"] = _iteration(zoned, Built(model, zoned.checked_problem(), case))
    for layout in model.layouts:
        checks[f"{layout} layout"] = check_layout(layout, model, case, reference)
    # Training a model whose tensors are missing or misshapen would only raise.
    if model.function.reference and built.subject.has_backward and not any(f.defect for f in checks["iteration"]):
        checks["training"] = check_training(model, case, device)

    findings = [replace(finding, check=check) for check, found in checks.items() for finding in found]
    return replace(verdict(findings, built.backend), findings=findings)


def _iteration(reference: Reference, built: Built) -> list[Finding]:
    subject = built.subject
    result = reference.iterate(subject, subject.has_backward)
    return reference.check(result, subject.gradients() if subject.has_backward else None)


def _worse(first: Iterable[Finding], later: Iterable[Finding]) -> list[Finding]:
    """For each tensor, the worse of the first call and a later one."""
    worst: dict[str, Finding] = {}
    for finding in *first, *later:
        rivals = worst.get(finding.tensor, finding), finding
        worst[finding.tensor] = max(rivals, key=lambda found: (bool(found.defect), found.error or 0))
    return list(worst.values())
