"""The optimiser of the `step` phase."""

from collections.abc import Iterable

import torch
from torch import Tensor

from fastrnn_bench.measure.worker.harness import ModelHarness, tensors_in
from fastrnn_bench.results.schema import Finding

LEARNING_RATE, MOMENTUM = 1e-3, 0.9  # Jittor's


class Weights:
    """A model's trainable tensors, and a copy of what they were."""

    def __init__(self, params: Iterable[Tensor]) -> None:
        self.params = [param for param in params if param.requires_grad]
        self._saved = [param.detach().clone() for param in self.params]

    @torch.no_grad()
    def rewind(self) -> None:
        for param, saved in zip(self.params, self._saved, strict=True):
            param.copy_(saved)


class Optimiser(Weights):
    """SGD whose steps are undone. So every iteration does the same work, nothing diverges, and the check holds."""

    def __init__(self, subject: ModelHarness) -> None:
        super().__init__(subject.params)
        self._sgd = torch.optim.SGD(self.params, lr=LEARNING_RATE, momentum=MOMENTUM)
        subject.iterate(backward=True)
        self.step()  # the first makes the momentum buffers, which must exist before a capture
        self.rewind()

    def step(self) -> None:
        self._sgd.step()


def follows_its_weights(subject: ModelHarness) -> Finding:
    """Undoing the steps would hide a model that computes from a stale copy of its weights, and saves that work."""
    weights = Weights(subject.params)
    before = next(tensors_in(subject.forward())).detach().clone()
    with torch.no_grad():
        for param in weights.params:
            param.mul_(0.5)
    stale = torch.equal(before, next(tensors_in(subject.forward())))
    weights.rewind()
    return Finding(tensor="the output", defect="does not follow a change of the weights" if stale else "")
