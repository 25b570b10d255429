"""Training parity: a few steps of SGD must change a model in the same way as they change the fp64 reference."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fastrnn_bench.measure.checks.reference import GroundTruth, Reference, Tensors
from fastrnn_bench.measure.worker.built import BuiltModel
from fastrnn_bench.measure.worker.harness import ModelHarness
from fastrnn_bench.measure.worker.optimiser import MOMENTUM
from fastrnn_bench.models.case import Case
from fastrnn_bench.models.problem import Problem, ScanProblem, copy_of
from fastrnn_bench.models.registry import Model
from fastrnn_bench.models.tensors import as_fp64, tensors_in
from fastrnn_bench.results.schema import Finding

STAGES = ((3, 0.0), (10, MOMENTUM))  # (SGD steps, momentum), as in Caffe2's test and then in Jittor's
MAX_SEQ_LEN = 12  # this check runs 13 iterations of three models, and the other checks cover long sequences
# The learning rate is chosen so that the first step lowers the loss by this fraction. All steps together then lower it
# by about a tenth, whatever the sizes.
FIRST_LOSS_DROP = 0.003


def check_training(model: Model, case: Case, device: torch.device) -> list[Finding]:
    """Compares the losses and the change of each weight. An error would be too small to see in the weight itself."""
    case = replace(case, seq_len=min(case.seq_len, MAX_SEQ_LEN), input_grad=False, state_grad=False)
    reference = Reference(model.workload, case, device)
    problem = reference.checked_problem()
    harness = BuiltModel(model, reference.checked_problem(), case).harness
    if (isinstance(problem, ScanProblem) and problem.has_jumps) or not problem.weights:
        return []  # a jump that rounding flips would change every later step, or there is nothing to train
    if harness.has_own_layout:
        return []  # SGD takes other steps where, say, one bias stands for the sum of two
    if not _loss(harness.forward(), case.batch).requires_grad:
        return []  # the model has a backward pass of its own, so autograd cannot train it on this loss

    train = partial(_train, problem=problem, learning_rate=_learning_rate(reference))
    # The loss is a sum of squares, and squaring doubles a relative error.
    ground_truth = GroundTruth(
        model.workload, problem, reference.precision, train, min_tolerance=2 * reference.precision.min_tolerance
    )
    return [ground_truth.finding(name, tensor) for name, tensor in train(harness).items()]


def _loss(result: Any, batch: int) -> Tensor:
    """The loss includes the final states, so that gradients flow back through them too."""
    return torch.stack([as_fp64(tensor).square().sum() for tensor in tensors_in(result)]).sum() / batch


def _learning_rate(reference: Reference) -> float:
    assert reference.workload.reference is not None, "callers check that there is one"
    problem = reference.checked_problem()
    problem = copy_of(problem, torch.float64, problem.device)
    model = reference.workload.reference(problem)
    loss = _loss(model.forward(*problem.inputs), problem.batch)
    gradients = torch.autograd.grad(loss, list(model.params), materialize_grads=True)
    slope = sum(as_fp64(gradient).square().sum().item() for gradient in gradients)
    return FIRST_LOSS_DROP * loss.item() / slope if slope else 0.0


def _train(harness: ModelHarness, problem: Problem, learning_rate: float) -> Tensors:
    initial = [as_fp64(param.detach()).clone() for param in harness.params]
    losses = []
    for steps, momentum in STAGES:
        optimiser = torch.optim.SGD(harness.params, lr=learning_rate, momentum=momentum)
        for _ in range(steps):
            harness.clear_gradients()
            loss = _loss(harness.forward(), problem.batch)
            loss.backward()
            optimiser.step()
            losses.append(loss.detach())
    weights = zip(problem.weights, harness.params, initial, strict=True)
    changes = {f"change of {name}": as_fp64(param.detach()) - before for name, param, before in weights}
    return {"losses": torch.stack(losses), **changes}
