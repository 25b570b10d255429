"""How tables and plots group rows, order them and name them."""

import math
import re
from collections.abc import Collection, Iterator, Sequence

import pandas as pd

from fastrnn_bench.results.baselines import is_loop
from fastrnn_bench.results.schema import CASE, LAUNCHES, PHASES, SIZES
from fastrnn_bench.results.throughput import THROUGHPUT

COMPARISON_GROUP = ("run_id", "device_name", "group", *CASE)  # rows that agree on these are ranked together
LETTERS = dict(zip(SIZES, "TBIHL", strict=True))
LAUNCH_TITLES = {"eager": "eager", "graph": "CUDA-graph replay"}
PHASE_TITLES = {phase: phase for phase in PHASES} | {"train": "forward + backward", "step": "SGD step"}
THROUGHPUT_TITLES = dict(zip(THROUGHPUT, ("tokens/s", "µs per step", "TFLOP/s"), strict=True))

# The part of a built-in model's name that names its workload. The rest names the implementation.
_WORKLOAD = re.compile(r"^(vl|gru|rnn_tanh|rnn_relu|indrnn|resnet\d+)_|_(layernorm(_output|_gates)?|dropout|zoneout)$")


def split(rows: pd.DataFrame, columns: Sequence[str]) -> Iterator[pd.DataFrame]:
    return (part for _, part in rows.groupby(list(columns), sort=False))


def launches_in(rows: pd.DataFrame) -> list[str]:
    return [launch for launch in LAUNCHES if (rows["launch"] == launch).any()]


def phases_in(rows: pd.DataFrame) -> list[str]:
    """The phases, from the least work to the most. Rankings use the last."""
    return [phase for phase in PHASES if (rows["phase"] == phase).any()]


def rankable(rows: pd.DataFrame) -> pd.DataFrame:
    """The rows that have a time, apart from those of a model that is wrong in another phase or mode of that case."""
    wrong = (rows["status"] == "wrong").groupby([rows[name] for name in (*COMPARISON_GROUP, "model")]).transform("any")
    return rows[(rows["status"] == "ok") & rows["median_ms"].between(0, math.inf, "neither") & ~wrong]


def with_ranking(rows: pd.DataFrame) -> pd.DataFrame:
    """Adds `rivals`: the baseline of the models that a row is ranked among, or "" if it is not ranked.

    A model that does less work is not ranked. Nor is an unchecked one, which may compute something else, unless its
    baseline is unchecked too, as a ResNet's is. An older run may hold a speed-up for it, which is removed.
    """
    is_unchecked = (rows["status"] == "ok") & rows["rel_error"].isna()
    own, baseline = (pd.MultiIndex.from_frame(rows[[*COMPARISON_GROUP, name]]) for name in ("model", "baseline"))
    unranked = (rows["caveat"] != "") | (is_unchecked & ~baseline.isin(own[is_unchecked]))
    return rows.assign(rivals=baseline_titles(rows).mask(unranked, ""), speedup=rows["speedup"].mask(unranked))


def baseline_titles(rows: pd.DataFrame) -> pd.Series:
    """Each row's baseline, but one title for a step whose fastest loop is not the same in all its rows."""
    loops = rows["baseline"].where(pd.Series(list(map(is_loop, rows["baseline"], rows["group"])), rows.index, bool))
    varies = loops.groupby([rows["run_id"], rows["group"]]).transform("nunique") > 1
    return rows["baseline"].mask(varies & loops.notna(), "the fastest loop")


def fastest_first(rows: pd.DataFrame) -> pd.DataFrame:
    """Sorts rows from `with_ranking` by time. Rivals stay together, and models that are not ranked come last."""
    ordered = rows.assign(unranked=rows["rivals"] == "").sort_values(["unranked", "rivals", "median_ms"])
    return ordered.drop(columns="unranked")


def rivals_title(rivals: str) -> str:
    return f"against {rivals}" if rivals else "not ranked"


def model_label(row: pd.Series) -> str:
    return f"{row['model']}*" if row["caveat"] else str(row["model"])


def baselines(rows: pd.DataFrame) -> str:
    return ", ".join(rows.loc[rows["speedup"].notna(), "rivals"].unique())


def caveats(rows: pd.DataFrame) -> list[str]:
    marked = rows[rows["caveat"] != ""].drop_duplicates("model")
    return [f"* {row['model']} does less work: it {row['caveat']}" for _, row in marked.iterrows()]


def unchecked(rows: pd.DataFrame) -> list[str]:
    """The models that have a time but no error, because there is no reference for them."""
    return list(rows.loc[(rows["status"] == "ok") & rows["rel_error"].isna(), "model"].unique())


def implementation(model: str, group: str) -> str:
    """The model's name without its workload: `triton` for both `gru_triton_layernorm` and `peephole_triton`."""
    within_group = model.removeprefix(f"{group}_")
    return _WORKLOAD.sub("", model) if "_" in within_group else within_group


def promised_backend(model: str, group: str) -> str:
    """`triton` for one of our models, `cudnn` for one of torch.nn's, and otherwise blank."""
    name = implementation(model, group)
    return name if name in ("cudnn", "triton") else ""


def used_fallback(row: pd.Series) -> bool:
    """Whether the model's name promises a backend, and it ran on another."""
    return row["backend"] != "" and not row["backend"].startswith(promised_backend(row["model"], row["group"]))


def shape_parts(row: pd.Series, without: Collection[str] = ()) -> list[str]:
    if row["group"] == "cnn":  # these sizes do not apply to a CNN
        without = [*without, "seq_len", "input_size", "hidden_size"]
    sizes = [f"{letter} {row[size]}" for size, letter in LETTERS.items() if size not in without]
    return [*sizes, "bidirectional"] if row["bidirectional"] else sizes


def case_parts(row: pd.Series, without: Collection[str] = ()) -> list[str]:
    return [*shape_parts(row, without), *filter(None, [row["precision"], row["variant"]])]


def group_title(row: pd.Series) -> str:
    return f"{row['group']}{f' ({row.case_name})' if row['case_name'] else ''} on {row['device_name']}"


def format_number(value: float) -> str:
    """Three significant digits, and no exponent. A missing number is blank."""
    return "" if pd.isna(value) else f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def format_speedup(speedup: float) -> str:
    return "" if pd.isna(speedup) else f"{speedup:.2f}×" if speedup < 9.995 else f"{speedup:.1f}×"
