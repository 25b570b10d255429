"""A model that has been built and compiled, with what that cost."""

import time
from dataclasses import dataclass
from functools import cached_property

import torch

from fastrnn_bench.measure.worker.backend import observe_backend
from fastrnn_bench.measure.worker.budget import SETTLING, repeat
from fastrnn_bench.measure.worker.harness import ModelHarness
from fastrnn_bench.measure.worker.timers import synchronize
from fastrnn_bench.models import registry
from fastrnn_bench.models.case import Case
from fastrnn_bench.models.precision import PRECISIONS
from fastrnn_bench.models.problem import Problem


@dataclass(frozen=True)
class Settled:
    slow: bool
    # The most that an eager iteration holds on top of weights and inputs. A graph makes the same allocations, but
    # once, at its capture.
    peak_mem_mb: float | None


class Built:
    def __init__(self, model: registry.Model, problem: Problem, case: Case, autograd: bool = True) -> None:
        torch.manual_seed(case.seed)
        start = time.perf_counter()
        definition = registry.build(model, problem, case.seed)
        self.subject = ModelHarness(definition, problem, PRECISIONS[case.precision], autograd)
        self.setup_s = time.perf_counter() - start
        self._settled: dict[bool, Settled] = {}  # with a backward pass, and without

    def settle(self, backward: bool) -> Settled:
        """Gets compilation over with, whatever --warmup says."""
        if backward not in self._settled:
            start = time.perf_counter()
            peaks, slow = repeat(lambda: self._weighed_iteration(backward), SETTLING)
            self.setup_s += time.perf_counter() - start
            self._settled[backward] = Settled(slow, peaks[-1])
        return self._settled[backward]

    @cached_property
    def backend(self) -> str:
        """To be asked once the model has settled."""
        return observe_backend(self.subject)

    def _weighed_iteration(self, backward: bool) -> float | None:
        subject = self.subject
        if subject.device.type != "cuda":
            subject.iterate(backward)
            return None
        subject.clear_gradients()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        subject.iterate(backward)
        synchronize(subject.device)
        return (torch.cuda.max_memory_allocated() - before) / 2**20
