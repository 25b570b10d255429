"""Builds a model and runs it until its compilers are done, recording the setup time and the peak memory."""

import time
from functools import cached_property

import torch

from fastrnn_bench.measure.worker.backend import observe_backend
from fastrnn_bench.measure.worker.budget import COMPILING, Repeated, repeat
from fastrnn_bench.measure.worker.harness import ModelHarness
from fastrnn_bench.measure.worker.memory import peak_mem_mb
from fastrnn_bench.models import registry
from fastrnn_bench.models.case import Case
from fastrnn_bench.models.precision import PRECISIONS
from fastrnn_bench.models.problem import Problem


class BuiltModel:
    def __init__(self, model: registry.Model, problem: Problem, case: Case, autograd: bool = True) -> None:
        torch.manual_seed(case.seed)
        start = time.perf_counter()
        definition = registry.build(model, problem)
        self.harness = ModelHarness(definition, problem, PRECISIONS[case.precision], autograd)
        self.setup_s = time.perf_counter() - start
        self._known_backend = model.backend
        self._steady: dict[bool, Repeated[float | None]] = {}  # keyed by whether it includes a backward pass

    def finish_compiling(self, backward: bool) -> Repeated[float | None]:
        """Runs a few iterations, whatever --warmup says, so that no compilation happens during timing.

        The result of each is its peak memory, on top of the weights and inputs. A CUDA graph makes the same
        allocations, but only once, when it is captured.
        """
        if backward not in self._steady:
            start = time.perf_counter()
            self._steady[backward] = repeat(lambda: self._iterate_and_measure_memory(backward), COMPILING)
            self.setup_s += time.perf_counter() - start
        return self._steady[backward]

    @cached_property
    def backend(self) -> str:
        """Read this only after `finish_compiling`."""
        return self._known_backend or observe_backend(self.harness)

    def _iterate_and_measure_memory(self, backward: bool) -> float | None:
        harness = self.harness
        if harness.device.type != "cuda":
            harness.iterate(backward)
            return None
        harness.clear_gradients()
        peak = peak_mem_mb(lambda: harness.iterate(backward))
        torch.cuda.synchronize()
        return peak
