import re
import runpy
from pathlib import Path

import pytest
from click.testing import CliRunner

EXAMPLE = Path(__file__).parents[3] / "scripts" / "examples" / "char_lm.py"


def test_the_character_model_learns_alike_before_and_after_convert(tmp_path, uninterpreted):
    main = runpy.run_path(str(EXAMPLE))["main"]
    small = "--steps 60 --seeds 1 --seq-len 16 --batch 16 --hidden-size 32"
    result = CliRunner().invoke(main, [*small.split(), "--out", str(tmp_path / "plot.png")], catch_exceptions=False)
    stock, ours = map(float, re.findall(r"loss (\S+)", result.output))
    assert ours == pytest.approx(stock, rel=1e-3) and ours < 4  # an untrained model is at 4.6
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
