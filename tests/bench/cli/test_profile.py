"""`bench profile`."""

import json
from pathlib import Path

from fastrnn_bench.results.trace import summarise
from tests.bench.helpers import TINY


def test_a_profile_marks_the_parts_and_names_the_costliest_work(bench, in_process):
    finished = bench("profile", *TINY, "--device", "cpu", "--models", "py,triton", "--phase", "step", "--out", "out")
    assert finished.status == 0
    assert "aten::mm" in finished.stdout and "idle ms" in finished.stdout and "needs an NVIDIA GPU" in finished.stdout
    (path,) = Path("out").iterdir()
    marks = [event["name"] for event in json.loads(path.read_text())["traceEvents"] if event["name"].startswith("##")]
    assert sorted(marks) == ["## backward ##", "## forward ##", "## optimiser ##"]
    calls = {kernel.name: kernel.launches for kernel in summarise(path.read_text(), on_gpu=False).kernels}
    assert calls["aten::sigmoid"] == 3 * 4
