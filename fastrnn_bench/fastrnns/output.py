"""Prints a run's forward and backward phases in the formats of fastrnns.

`groups` maps fastrnns's name for a group to its runners.
"""

import json
from collections.abc import Iterator, Mapping, Sequence

import pandas as pd

from fastrnn_bench.report import labels
from fastrnn_bench.results.schema import NO_BACKWARD

Groups = Mapping[str, Sequence[str]]

_TITLES = {"vl_lstm": "variable-length sequence LSTMs", "lstm": "LSTMs", "resnet": "ResNets"}
_HEADER = ("name", "avg_fwd", "std_fwd", "info_fwd", "avg_bwd", "std_bwd", "info_bwd")
_SUFFIXES = {"forward": "", "backward": "-backward"}
_WIDTH = 16


def table(results: pd.DataFrame, groups: Groups, separator: str) -> str:
    def line(cells: Sequence[object]) -> str:
        texts = (f"{cell:.4g}" if isinstance(cell, float) else str(cell) for cell in cells)
        return separator.join(text[:_WIDTH].rjust(_WIDTH) for text in texts)

    rows, lines = _reportable(results), []
    for group, names in groups.items():
        lines += [f"Benchmarking {_TITLES[group]}...", line(_HEADER)]
        for name in names:
            if (name, "forward") in rows.index:
                forward, backward = (rows.loc[(name, phase), ["mean_ms", "std_ms"]] for phase in _SUFFIXES)
                lines.append(line([name, *forward, None, *backward, None]))
        lines.append("")
    return "\n".join(lines)


def oss(results: pd.DataFrame, groups: Groups) -> str:
    means = _reportable(results)["mean_ms"]
    return json.dumps(
        {
            group: {name: means[name, phase] for name in names if (name, phase) in means.index}
            for group, phase, names in _series(groups)
        }
    )


def pep(results: pd.DataFrame, samples: pd.DataFrame, groups: Groups) -> str:
    rows, lines = _reportable(results), []
    for group, phase, names in _series(groups):
        for name in names:
            if (name, phase) in rows.index:
                times = samples.loc[(samples["model"] == name) & (samples["phase"] == phase), "time_ms"].tolist()
                for time in times or [0.0] * int(rows["samples"][name, "forward"]):
                    record = {"type": "NET", "metric": f"{group}-{name}", "unit": "ms", "value": str(time)}
                    lines.append(f"Caffe2Observer {json.dumps(record)}\n")
    return "".join(lines)


def notes(results: pd.DataFrame) -> list[str]:
    """The caveats and messages, for which fastrnns's formats have no field."""
    with_message = results[results["message"] != ""].drop_duplicates(["model", "status"])
    lines = labels.caveats(results)
    for model, status, message in with_message[["model", "status", "message"]].to_numpy():
        left_out = status != "ok" and message != NO_BACKWARD
        lines.append(f"{model}{f' ({status})' * left_out}: {message}")
    return lines


def _series(groups: Groups) -> Iterator[tuple[str, str, Sequence[str]]]:
    for group, names in groups.items():
        for phase, suffix in _SUFFIXES.items():
            yield group + suffix, phase, names


def _reportable(results: pd.DataFrame) -> pd.DataFrame:
    """The rows of the runners that worked, by runner and phase. As in fastrnns, a missing backward pass is 0 ms."""
    empty = (results["status"] == "skipped") & (results["message"] == NO_BACKWARD)
    worked = (empty | (results["status"] == "ok")).groupby(results["model"]).transform("all")
    rows = results.assign(mean_ms=results["mean_ms"].mask(empty, 0.0), std_ms=results["std_ms"].mask(empty, 0.0))
    return rows[worked].set_index(["model", "phase"])
