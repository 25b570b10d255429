"""Training parity: a model must learn what the fp64 reference learns, and so what its baseline does."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fastrnn_bench.measure.checks.reference import Reference, Tensors, Truth
from fastrnn_bench.measure.worker.built import Built
from fastrnn_bench.measure.worker.harness import ModelHarness, tensors_in
from fastrnn_bench.measure.worker.optimiser import MOMENTUM
from fastrnn_bench.models.case import Case
from fastrnn_bench.models.problem import Problem, copy_of
from fastrnn_bench.models.registry import Model
from fastrnn_bench.results.schema import Finding

STAGES = ((3, 0.0), (10, MOMENTUM))  # steps and momentum: Caffe2's check, and then Jittor's
MOST_STEPS = 12  # of a sequence. The other checks cover long ones, and this one takes 13 iterations of three models.
FIRST_DROP = 0.003  # of the loss, in the first step. All steps then lower it by about a tenth, whatever the sizes.


def check_training(model: Model, case: Case, device: torch.device) -> list[Finding]:
    """The losses, and how far each weight has moved: in the weights themselves, an error would drown."""
    case = replace(case, seq_len=min(case.seq_len, MOST_STEPS), input_grad=False, state_grad=False)
    reference = Reference(model.function, case, device)
    problem = reference.checked_problem()
    subject = Built(model, reference.checked_problem(), case).subject
    if not _loss(subject.forward(), case.batch).requires_grad:
        return []  # its `backward` is its own, and takes no other loss

    train = partial(_train, problem=problem, learning_rate=_learning_rate(reference))
    # A square doubles a relative error.
    truth = Truth(model.function, problem, reference.precision, train, floor=2 * reference.precision.floor)
    return [truth.finding(name, tensor) for name, tensor in train(subject).items()]


def _loss(result: Any, batch: int) -> Tensor:
    """It takes in the final states too, so gradients flow back through them."""
    return torch.stack([tensor.double().square().sum() for tensor in tensors_in(result)]).sum() / batch


def _learning_rate(reference: Reference) -> float:
    assert reference.function.reference is not None, "callers ask whether there is one"
    problem = reference.checked_problem()
    problem = copy_of(problem, torch.float64, problem.device)
    loss = _loss(reference.function.reference(problem).forward(*problem.inputs), problem.batch)
    slope = sum(gradient.square().sum().item() for gradient in torch.autograd.grad(loss, [*problem.weights.values()]))
    return FIRST_DROP * loss.item() / slope if slope else 0.0


def _train(subject: ModelHarness, problem: Problem, learning_rate: float) -> Tensors:
    initial = [param.detach().to(torch.float64, copy=True) for param in subject.params]
    losses = []
    for steps, momentum in STAGES:
        optimiser = torch.optim.SGD(subject.params, lr=learning_rate, momentum=momentum)
        for _ in range(steps):
            subject.clear_gradients()
            loss = _loss(subject.forward(), problem.batch)
            loss.backward()
            optimiser.step()
            losses.append(loss.detach())
    weights = zip(problem.weights, subject.params, initial, strict=True)
    changes = {f"change of {name}": param.detach() - before for name, param, before in weights}
    return {"losses": torch.stack(losses), **changes}
