"""Gives each program a thread under the interpreter, so that the programs really wait. A poll is an atomic add of 0.

Only one thread runs at a time, and it runs until it has to wait. So every run is the same, and each program gets as far
ahead of the others as the barriers allow, which is the order in which a missing barrier does the most harm.
"""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor, as_completed


class Scheduler:
    """Stands in for a kernel's function, which the interpreter calls for one program after another."""

    MAX_POLLS = 100  # in a row, by all programs together, before they count as deadlocked

    def __init__(self, function, grid, builder):
        self.function, self.builder = function, builder
        self.queue = list(itertools.product(*map(range, grid)))
        self.changed, self.polls = threading.Condition(), 0

    def __getattr__(self, name):
        return getattr(self.function, name)

    def __call__(self, **arguments):
        def program(index):
            with self.changed:
                self._wait_for_turn(index)
                try:
                    self.function(**arguments)
                finally:
                    self.queue.remove(index)
                    self.changed.notify_all()

        if self.queue:
            with ThreadPoolExecutor(len(self.queue)) as pool:
                # After a failure, `map` would cancel the programs that have not started, and the others would wait.
                for future in as_completed([pool.submit(program, index) for index in list(self.queue)]):
                    future.result()

    def poll(self):
        """Lets all the other programs run first."""
        self.polls += 1
        assert self.polls < self.MAX_POLLS, "a program waits for one that never arrives"
        self.queue.append(self.queue.pop(0))
        self.changed.notify_all()
        self._wait_for_turn(self.queue[-1])

    def _wait_for_turn(self, index):
        self.changed.wait_for(lambda: self.queue[0] == index)
        self.builder.grid_idx = index


def run_programs_in_turn(monkeypatch):
    from triton.runtime import interpreter

    builder, launch, running = interpreter.interpreter_builder, interpreter.GridExecutor.__call__, []
    atomic = builder.create_atomic_rmw

    def scheduled_atomic(operation, pointer, value, *args):
        if value.data.any():
            running[-1].polls = 0
        else:
            running[-1].poll()
        return atomic(operation, pointer, value, *args)

    def scheduled_launch(executor, *args, **kwargs):
        executor.fn = Scheduler(executor.fn, executor.grid, builder)
        running.append(executor.fn)
        launch(executor, *args, **kwargs)

    monkeypatch.setattr(builder, "create_atomic_rmw", scheduled_atomic)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", scheduled_launch)
