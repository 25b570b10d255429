"""What each `--precision` means."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from fastrnn_bench import _compat
from fastrnn_bench.models import requirements


@dataclass(frozen=True)
class Precision:
    dtype: torch.dtype  # of weights and inputs
    # The reference loop's error sets the tolerance, but it can be small by luck, or because its matmuls are too small
    # to use TF32. So no tolerance is below this. For the short mantissas it is two units in the last place. For fp32
    # it is well below the 3e-4 that TF32 would give.
    min_tolerance: float
    kink_margin: float  # a pre-activation this close to zero, relative to the others, may be rounded to either sign
    tf32: bool = False
    autocast: torch.dtype | None = None

    def activate(self) -> None:
        """Sets cuDNN's and matmul's TF32 switches, for the whole process."""
        _compat.set_tf32(self.tf32)

    def wrap(self, forward: Callable[..., Any], device: torch.device) -> Callable[..., Any]:
        """`forward` under autocast, if this precision uses it. Each call casts the weights anew, as training must."""
        return forward if self.autocast is None else torch.autocast(device.type, self.autocast)(forward)

    def unavailable(self, device: torch.device) -> str | None:
        """The reason why the device does not support this precision, or None."""
        if self.tf32:
            return requirements.tf32(device)
        before_ampere = device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0)
        if before_ampere and torch.bfloat16 in (self.dtype, self.autocast):
            return "bf16 needs a GPU of compute capability 8.0 or more"
        return None


PRECISIONS = {
    "fp32": Precision(torch.float32, min_tolerance=3e-5, kink_margin=2**-18),
    "tf32": Precision(torch.float32, min_tolerance=2**-9, kink_margin=2**-9, tf32=True),
    "fp16": Precision(torch.float16, min_tolerance=2**-9, kink_margin=2**-9),
    "bf16": Precision(torch.bfloat16, min_tolerance=2**-6, kink_margin=2**-6),
    "amp-fp16": Precision(torch.float32, min_tolerance=2**-9, kink_margin=2**-9, autocast=torch.float16),
    "amp-bf16": Precision(torch.float32, min_tolerance=2**-6, kink_margin=2**-6, autocast=torch.bfloat16),
}
