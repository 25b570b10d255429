"""The general engine, `cuda-graph`, for a recurrence that our kernels cannot take.

Inductor compiles one step and its gradient, and a CUDA graph replays several steps at a time.

tracing.py        traces the step's two passes as functions of one step's tensors
convolutions.py   writes a strict fp32 convolution as a GEMM
walk.py           runs such a function over time
engine.py         runs a recurrence's two passes, and takes the weights' gradients as GEMMs
"""

from .engine import GeneralEngine

__all__ = ["GeneralEngine"]
