"""The two launch modes."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from fastrnn_bench.errors import one_line
from fastrnn_bench.measure.planning.task import Task
from fastrnn_bench.measure.worker.harness import ModelHarness, tensors_in
from fastrnn_bench.measure.worker.optimiser import Optimiser
from fastrnn_bench.measure.worker.timers import stopwatch

Mark = Callable[[str], AbstractContextManager[Any]]


class CaptureError(Exception):
    """The model runs, but not inside a CUDA graph. The attempt may have left the process's CUDA state broken."""


class Launcher:
    """`mark` is entered around each part of an iteration, with the part's name."""

    def __init__(self, subject: ModelHarness, task: Task, mark: Mark = nullcontext) -> None:
        self.result: Any = None
        self._subject, self._task, self._mark = subject, task, mark
        self._watch = stopwatch(subject.device)
        self._optimiser = Optimiser(subject) if task.phase == "step" else None
        self._prepare()

    def __call__(self) -> float:
        """Runs one iteration, keeps its result, and returns the time of its phase."""
        self._iterate()
        time_ms = self._watch.read()
        if self._optimiser:
            self._optimiser.rewind()
        return time_ms

    def _prepare(self) -> None:
        raise NotImplementedError

    def _iterate(self) -> None:
        raise NotImplementedError


class Eager(Launcher):
    def _prepare(self) -> None:
        self._forward_watch = nullcontext() if self._task.phase == "backward" else self._watch

    def _iterate(self) -> None:
        self.result = None
        self._subject.clear_gradients()
        with self._mark("forward"), self._forward_watch:
            self.result = self._subject.forward()
        if self._task.backward:
            args = self._subject.backward_setup(self.result)
            with self._mark("backward"), self._watch:
                self._subject.backward(args)
        if self._optimiser:
            with self._mark("optimiser"), self._watch:
                self._optimiser.step()


class Graph(Launcher):
    """Replays each part of an iteration as a graph of its own, in one memory pool, always all and in their order.

    `backward_setup` runs once between the captures, so it is in no graph. The model must be warm, and must have
    run only on the current stream, which cannot be the default one: autograd runs a backward operation on the stream
    of its forward, and cuBLAS makes a workspace for each stream that it meets.
    """

    def _prepare(self) -> None:
        subject = self._subject
        self._graphs: list[tuple[str, torch.cuda.CUDAGraph]] = []
        subject.iterate(self._task.backward)  # torch may have dropped cuBLAS's workspaces with an earlier graph
        subject.clear_gradients()
        try:
            with self._capturing("forward"):
                self.result = subject.forward()
            if self._task.backward:
                args = self._args = subject.backward_setup(self.result)  # the graph reads them, so they must live
                with self._capturing("backward"):
                    subject.backward(args)
            if self._optimiser:
                with self._capturing("optimiser"):
                    self._optimiser.step()
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise CaptureError(f"cannot be captured in a CUDA graph: {one_line(_first_cause(error))}") from error
        self._untimed = 1 if self._task.phase == "backward" else 0

        # Capturing runs nothing, and the pool may hold an earlier row's results. Only a replay may pass the check.
        for tensor in tensors_in([self.result, subject.gradients()]):
            if tensor.is_floating_point():
                tensor.detach().fill_(torch.nan)

    def _iterate(self) -> None:
        self._replay(self._graphs[: self._untimed])
        timed = self._graphs[self._untimed :]
        with self._watch:
            self._replay(timed)

    def _replay(self, graphs: list[tuple[str, torch.cuda.CUDAGraph]]) -> None:
        for part, graph in graphs:
            with self._mark(part):
                graph.replay()

    def _capturing(self, part: str) -> torch.cuda.graph:
        pool = self._graphs[0][1].pool() if self._graphs else None
        graph = torch.cuda.CUDAGraph()
        self._graphs.append((part, graph))
        return torch.cuda.graph(graph, pool=pool, stream=torch.cuda.current_stream())


def _first_cause(error: BaseException) -> BaseException:
    """Ending a broken capture raises too, and says less than the error that broke it."""
    while error.__context__ is not None:
        error = error.__context__
    return error


LAUNCHERS: dict[str, type[Launcher]] = {"eager": Eager, "graph": Graph}
