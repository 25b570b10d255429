"""The ResNets as workloads. They have no reference, and of the sizes only the batch applies to them."""

import torch

from fastrnn_bench.models.case import Case
from fastrnn_bench.models.definition import NO_PROJECTION, Unsupported
from fastrnn_bench.models.problem import Problem, sizes_of
from fastrnn_bench.models.workloads.workload import Workload

BATCH, IMAGE_SIDE, CLASSES = 32, 224, 1000


def _make_problem(case: Case) -> Problem:
    """The images need no gradient. torchvision initialises the weights, under the seed that the worker sets."""
    if case.proj_size:
        raise Unsupported(NO_PROJECTION)
    generator = torch.Generator().manual_seed(case.seed)
    images = torch.randn(case.batch, 3, IMAGE_SIDE, IMAGE_SIDE, generator=generator)
    # About as large as the gradient of a mean cross-entropy. A standard normal one could overflow in fp16.
    grad_output = torch.randn(case.batch, CLASSES, generator=generator) / (case.batch * CLASSES**0.5)
    return Problem(**sizes_of(case), weights={}, inputs=(images,), grad_output=grad_output)


RESNET18, RESNET50 = (
    Workload(
        name=name,
        outputs=("logits",),
        make_problem=_make_problem,
        reference=None,
        baseline=name,
        fixed_sizes={"seq_len": 1, "input_size": IMAGE_SIDE, "hidden_size": 1},
        default_batch=BATCH,
    )
    for name in ("resnet18", "resnet50")
)
