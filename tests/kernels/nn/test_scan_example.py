import importlib
import re
from pathlib import Path

import pytest
from click.testing import CliRunner

ROOT = Path(__file__).parents[3]


def test_the_custom_cell_learns_alike_in_both_loops(fused, uninterpreted, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts" / "examples")  # Dynamo imports the module of each function
    main = importlib.import_module("custom_cell").main
    small = "--steps 40 --seq-len 8 --batch 16 --head-size 8"
    output = CliRunner().invoke(main, small.split(), catch_exceptions=False).output
    (first, last), (_, fused_last) = ([*map(float, pair)] for pair in re.findall(r"loss (\S+) -> (\S+)", output))
    assert "runs on triton" in output
    assert fused_last == pytest.approx(last, rel=1e-3) and last < first - 0.3
    assert float(output.split()[-1]) < 1e-2


@pytest.mark.filterwarnings("error:fastrnn_kernels runs")
def test_the_code_in_the_docs_runs_fused(fused, uninterpreted):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "cells.md").read_text("utf-8"), re.DOTALL)
    names = {}
    exec("".join(blocks), names)
    assert names["fused_values"].shape == (10, 8, 1)


@pytest.mark.filterwarnings("error:fastrnn_kernels runs")
@pytest.mark.slow
def test_the_cell_that_opens_the_readme_runs_fused(fused, uninterpreted):
    block = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.DOTALL)[1]
    names = {}
    exec(block.replace(".cuda()", '.to("cuda")').replace("cuda", fused["device"]), names)
    assert names["ys"].shape == (100, 64, 512) and names["ys"][-1].equal(names["h"])


@pytest.mark.slow
def test_the_spiking_network_learns_alike_in_both_loops(fused, uninterpreted, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts" / "examples")
    small = "--steps 60 --seq-len 12 --batch 32 --size 128"
    output = CliRunner().invoke(importlib.import_module("spiking").main, small.split(), catch_exceptions=False).output
    (first, last), (_, fused_last) = ([*map(float, pair)] for pair in re.findall(r"loss (\S+) -> (\S+)", output))
    assert "runs on triton" in output
    assert fused_last == pytest.approx(last, abs=0.1) and last < first - 0.5
