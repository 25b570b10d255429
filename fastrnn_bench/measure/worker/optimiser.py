"""The optimiser of the `step` phase."""

from collections.abc import Iterable

import torch
from torch import Tensor

from fastrnn_bench.measure.worker.harness import ModelHarness
from fastrnn_bench.models.definition import Unsupported
from fastrnn_bench.models.tensors import tensors_in
from fastrnn_bench.results.schema import Finding

LEARNING_RATE, MOMENTUM = 1e-3, 0.9  # as in Jittor's RNN benchmark


class WeightSnapshot:
    """A model's trainable tensors, and a copy of their values to restore them from."""

    def __init__(self, params: Iterable[Tensor]) -> None:
        self.params = [param for param in params if param.requires_grad]
        self._saved = [param.detach().clone() for param in self.params]

    @torch.no_grad()
    def restore(self) -> None:
        for param, saved in zip(self.params, self._saved, strict=True):
            param.copy_(saved)


class Optimiser(WeightSnapshot):
    """SGD whose steps are undone, so that every iteration does the same work and can be compared with fp64."""

    def __init__(self, harness: ModelHarness) -> None:
        super().__init__(harness.params)
        if not self.params:
            raise Unsupported("has no weights to train")
        self._sgd = torch.optim.SGD(self.params, lr=LEARNING_RATE, momentum=MOMENTUM)
        harness.iterate(backward=True)
        self.step()  # the first step allocates the momentum buffers, which must exist before a capture
        self.restore()

    def step(self) -> None:
        self._sgd.step()


def check_weights_are_live(harness: ModelHarness) -> Finding:
    """Checks that the output changes when the weights do.

    A model could save work by computing from a stale copy of its weights, and undoing each step would hide that.
    """
    weights = WeightSnapshot(harness.params)
    before = [tensor.detach().clone() for tensor in tensors_in(harness.forward())]
    with torch.no_grad():
        for param in weights.params:
            param.mul_(0.5)
    stale = all(map(torch.equal, before, tensors_in(harness.forward())))
    weights.restore()
    return Finding(tensor="the output", defect="does not follow a change of the weights" if stale else "")
