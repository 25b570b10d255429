"""`--fuser` and `--executor`."""

import pytest

from fastrnn_bench import _compat
from fastrnn_bench.measure.worker import fuser
from fastrnn_bench.measure.worker.jobs import JobRunner
from tests.bench.helpers import CPU, task


@pytest.mark.parametrize("choice", fuser.CHOICES, ids="=".join)
def test_a_fuser_or_executor_holds_for_its_own_case_only(choice):
    def switches():
        values = {name: _compat.swap_jit_switch(name, 1) for name in _compat.JIT_SWITCHES}
        for name, value in values.items():
            _compat.swap_jit_switch(name, value)
        return values

    runner, before = JobRunner(CPU), switches()
    assert runner.measure(task("jit", jit=(choice, ("cuda_pointwise_block_size", 64)))).status == "ok"
    assert switches() == before | fuser.CHOICES[choice] | {"cuda_pointwise_block_size": 64}
    runner.measure(task("py"))
    assert switches() == before
