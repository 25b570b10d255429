"""Made-up rows and run folders."""

from dataclasses import replace
from pathlib import Path

from fastrnn_bench.results.folder import RunFolder
from fastrnn_bench.results.schema import Row, key_of


def row(model, **changes):
    blank = Row(
        run_id="run",
        timestamp="2026-01-02T03:04:05Z",
        commit="",
        device_name="Test GPU",
        torch_version="2.11.0",
        triton_version="3.6.0",
        group="lstm",
        model=model,
        precision="tf32",
        launch="eager",
        phase="train",
        seq_len=100,
        batch=64,
        input_size=512,
        hidden_size=512,
        layers=1,
        bidirectional=False,
        baseline="cudnn",
    )
    return replace(blank, **changes)


def folder_for(path, rows):
    Path(path).mkdir(parents=True, exist_ok=True)
    return RunFolder(Path(path), {"run_id": "run", "timestamp": "", "commit": "", "options": {}, "machine": {}}, rows)


def write_run(path, outcomes):
    """A finished run of (row, outcome) pairs. A row that comes twice has two rounds."""
    folder = folder_for(path, [row for row, _ in outcomes])
    folder.create()
    for planned, outcome in outcomes:
        folder.record(key_of(planned), outcome)
    folder.finish()
    return Path(path)
