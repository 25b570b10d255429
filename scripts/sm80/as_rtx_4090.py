"""A plugin that has a Hopper GPU run Ampere's code, planned within the limits of an RTX 4090.

It shows that this code is right and fits. It does not give the speed of an Ampere or Ada card.
"""

import os

import torch

from fastrnn_kernels import gpu
from fastrnn_kernels.sizes import KB, MB


def describe(device: torch.device) -> gpu.Gpu:
    return gpu.Gpu(capability=89, multiprocessors=128, shared_bytes=99 * KB, l2_bytes=72 * MB)


os.environ["TRITON_OVERRIDE_ARCH"] = "sm80"
gpu.describe = describe
