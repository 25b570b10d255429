"""Runs timed iterations in the two launch modes: eagerly, and by replaying CUDA graphs."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from fastrnn_bench.errors import one_line
from fastrnn_bench.measure.planning.task import Task
from fastrnn_bench.measure.worker.harness import ModelHarness
from fastrnn_bench.measure.worker.optimiser import Optimiser
from fastrnn_bench.measure.worker.timers import make_timer
from fastrnn_bench.models.tensors import tensors_in

Annotate = Callable[[str], AbstractContextManager[Any]]


class CaptureError(Exception):
    """The model runs, but not inside a CUDA graph. The attempt may have left the process's CUDA state broken."""


class Launcher:
    """Each call runs and times one iteration. `annotate(name)` is entered around each part of it, for the profiler."""

    def __init__(self, harness: ModelHarness, task: Task, annotate: Annotate = nullcontext) -> None:
        self.result: Any = None
        self._harness, self._task, self._annotate = harness, task, annotate
        self._timer = make_timer(harness.device)
        self._optimiser = Optimiser(harness) if task.phase == "step" else None

    def __call__(self) -> float:
        """Runs one iteration, keeps its result, and returns the time of its phase."""
        self._iterate()
        time_ms = self._timer.read()
        if self._optimiser:
            self._optimiser.restore()
        return time_ms

    def _iterate(self) -> None:
        raise NotImplementedError


class EagerLauncher(Launcher):
    def _iterate(self) -> None:
        self.result = None
        self._harness.clear_gradients()
        with self._annotate("forward"), nullcontext() if self._task.phase == "backward" else self._timer:
            self.result = self._harness.forward()
        if self._task.backward:
            args = self._harness.backward_setup(self.result)
            with self._annotate("backward"), self._timer:
                self._harness.backward(args)
        if self._optimiser:
            with self._annotate("optimiser"), self._timer:
                self._optimiser.step()


class GraphLauncher(Launcher):
    """Captures forward, backward and the optimiser as a graph each. They share a memory pool, so all replay in order.

    `backward_setup` runs once between the captures, so it is in no graph. The model must be warm, and must have run
    only on the current stream, which cannot be the default stream. That is because autograd runs each backward
    operation on the stream of its forward, and cuBLAS allocates a workspace for each stream that it sees.
    """

    def __init__(self, harness: ModelHarness, task: Task, annotate: Annotate = nullcontext) -> None:
        super().__init__(harness, task, annotate)
        self._graphs: list[tuple[str, torch.cuda.CUDAGraph]] = []
        harness.iterate(self._task.backward)  # torch may have dropped cuBLAS's workspaces with an earlier graph
        harness.clear_gradients()
        try:
            with self._capturing("forward"):
                self.result = harness.forward()
            if self._task.backward:
                args = self._args = harness.backward_setup(self.result)  # the graph reads them, so keep them alive
                with self._capturing("backward"):
                    harness.backward(args)
            if self._optimiser:
                with self._capturing("optimiser"):
                    self._optimiser.step()
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise CaptureError(f"cannot be captured in a CUDA graph: {one_line(_first_cause(error))}") from error
        self._untimed_graphs = 1 if self._task.phase == "backward" else 0

        # Capturing runs no kernels, and the pool may still hold an earlier row's results. Filling the outputs with
        # NaN ensures that only values written by a replay can pass the check.
        given = [*harness.leaves, *tensors_in(harness.definition.inputs)]
        kept = {_storage(tensor) for tensor in given} | {None}  # a result may be an input, which no replay writes
        for tensor in tensors_in([self.result, [leaf.grad for leaf in harness.leaves]]):
            if (tensor.is_floating_point() or tensor.is_complex()) and _storage(tensor) not in kept:
                tensor.detach().fill_(torch.nan)

    def _iterate(self) -> None:
        self._replay(self._graphs[: self._untimed_graphs])
        timed = self._graphs[self._untimed_graphs :]
        with self._timer:
            self._replay(timed)

    def _replay(self, graphs: list[tuple[str, torch.cuda.CUDAGraph]]) -> None:
        for part, graph in graphs:
            with self._annotate(part):
                graph.replay()

    def _capturing(self, part: str) -> torch.cuda.graph:
        pool = self._graphs[0][1].pool() if self._graphs else None
        graph = torch.cuda.CUDAGraph()
        self._graphs.append((part, graph))
        return torch.cuda.graph(graph, pool=pool, stream=torch.cuda.current_stream())


def _storage(tensor: torch.Tensor) -> int | None:
    return None if tensor.is_sparse else tensor.untyped_storage().data_ptr()


def _first_cause(error: BaseException) -> BaseException:
    """Ending a failed capture raises a second error, which says less than the one that made it fail."""
    while error.__context__ is not None:
        error = error.__context__
    return error


LAUNCHERS: dict[str, type[Launcher]] = {"eager": EagerLauncher, "graph": GraphLauncher}
