"""Makes the random numbers in a user's code repeat."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor


@contextmanager
def seeded(device: torch.device, seed: int = 0) -> Iterator[None]:
    """Seeds the generators of torch, NumPy and Python, and restores them afterwards."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(seed)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


def generator_states(device: torch.device) -> list[Any]:
    """A value that changes whenever torch, NumPy or Python draws a random number."""
    of_torch = [torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])]
    of_numpy = [np.asarray(part).tolist() for part in np.random.get_state()]
    return [random.getstate(), of_numpy, *(state.tolist() for state in of_torch)]


class OutputGradients:
    """Seeded gradients for a model's outputs. Each is drawn once, and is the same for every copy of the model."""

    def __init__(self) -> None:
        self._drawn: dict[Any, Tensor] = {}

    def __call__(self, outputs: Sequence[Tensor]) -> list[Tensor]:
        return [self._gradient(index, output) for index, output in enumerate(outputs)]

    def _gradient(self, index: int, output: Tensor) -> Tensor:
        key = index, output.shape
        if key not in self._drawn:
            generator = torch.Generator(output.device).manual_seed(index)
            self._drawn[key] = torch.randn(output.shape, generator=generator, device=output.device).to(output.dtype)
        return self._drawn[key]
