"""The engine that works in parallel over time, for a step without exchanges that is affine in its states.

Many such steps together are one affine *map* of the states (device/affine_maps.py). So the states at any time can be
predicted without taking the earlier steps in order (lookback.py), and from there the step itself runs (kernel.py). The
gradient of a step is affine even where the step is not. Then only the backward pass is parallel.
"""

from .engine import PARALLEL

__all__ = ["PARALLEL"]
