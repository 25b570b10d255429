"""The engine for large batches and wide layers, in Gluon. It is built for throughput, where the others cut latency.

A program's tile has 64 batch rows or more, of which each warp has 16. Each product is a pipelined matmul over slices of
its operand, and the weights stay in shared memory as far as they fit (pipeline.py). Both passes all-gather their
operand, from registers to registers (gathering.py). The results stay where the tensor cores left them (layouts.py).
"""

from .engine import TILED

__all__ = ["TILED"]
