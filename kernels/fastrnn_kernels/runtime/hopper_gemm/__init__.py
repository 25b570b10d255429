"""Our own GEMMs for Hopper, where they beat cuBLAS. All are deterministic.

narrow.py    the gradients of a narrow layer's two weights, from one reading of the gates' gradient
scaled.py    TF32 on the fp16 tensor cores, with a proof for each tile that it lost nothing
launches.py  the kernels and buffers that make up each GEMM
choice.py    which sizes they take
"""

from .choice import DONE, OwnGemms

__all__ = ["DONE", "OwnGemms"]
