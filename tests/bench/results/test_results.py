"""Writing a run folder, and reading it back."""

import csv
import errno
import io
import re
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

import fastrnn_bench as fb
from fastrnn_bench.results.schema import key_of
from fastrnn_bench.results.stats import Outcome
from tests.bench.helpers import UNINSTALLED, timed
from tests.bench.results.helpers import folder_for, row, write_run

AWKWARD = '=SUM(A1), "quoted"; café\nsecond line'
WRONG = Outcome(status="wrong", message="y is off", rel_error=0.5)


@pytest.fixture
def clean():
    outcomes = [
        (row("cudnn"), timed(3.5, 4.5)),
        (row("triton"), timed(1.25, 1.25)),
        (row("py"), Outcome(status="failed", message=AWKWARD)),
    ]
    return write_run("runs/first", outcomes) / "results.csv"


def test_a_row_summarises_its_rounds():
    rounds = [timed(1, 2, 9), timed(4, 4, 4), timed(3, 3, 30)]
    path = write_run("run", [*((row("triton"), outcome) for outcome in rounds), (row("cudnn"), timed(6))])
    ours = fb.load_results(path).iloc[0]
    assert list(ours[["median_ms", "low_ms", "high_ms", "rounds", "samples", "speedup"]]) == [3, 2, 4, 3, 9, 2]
    assert list(ours[["mean_ms", "std_ms"]]) == pytest.approx([60 / 9, 9.02774], rel=1e-5)


def test_one_wrong_round_takes_away_the_times_and_every_speedup_against_that_model():
    cudnn, triton = row("cudnn"), row("triton")
    forward = [(row(model, phase="forward"), timed(1)) for model in ("cudnn", "triton")]
    results = fb.load_results(write_run("run", [(cudnn, timed(6)), (triton, timed(2)), (cudnn, WRONG), *forward]))
    assert list(results["status"]) == ["wrong", "ok", "ok", "ok"]
    assert list(results["median_ms"].isna()) == [True, False, False, False]
    assert results["speedup"].isna().all()
    assert list(fb.load_samples("run")["time_ms"]) == [2, 1, 1]


def test_columns_are_typed_and_text_stays_text(clean):
    results = fb.load_results(clean)
    assert results["timestamp"][0] == pd.Timestamp("2026-01-02 03:04:05", tz="UTC")
    assert list(map(str, results.dtypes[["batch", "rounds", "speedup", "bidirectional"]])) == [
        "int64",
        "Int64",
        "float64",
        "bool",
    ]
    assert list(results["message"]) == ["", "", AWKWARD]
    assert "\"'=SUM" in clean.read_text()


def test_a_file_a_run_a_folder_of_runs_and_a_list_all_load(clean):
    second = write_run("runs/second", [(row("jit", run_id="second"), timed(1))])
    sources = [clean, "runs/first", "runs", [clean, second], ["runs", clean]]
    assert [len(fb.load_results(source)) for source in sources] == [3, 3, 4, 4, 4]


def resave(text, delimiter=",", cell=str, header=str, **options):
    head, *records = csv.reader(io.StringIO(text))
    output = io.StringIO()
    csv.writer(output, delimiter=delimiter, **options).writerows([map(header, head), *(map(cell, r) for r in records)])
    return output.getvalue()


@pytest.mark.parametrize(
    "save",
    [
        lambda text: resave(text).encode("utf-8-sig"),
        lambda text: resave(text, "\t").encode("utf-16"),
        lambda text: resave(text, ";", lambda cell: re.sub(r"^(\d+)\.(\d+)$", r"\1,\2", cell)).encode("cp1252"),
        lambda text: resave(text, header=str.upper, quoting=csv.QUOTE_ALL).replace("False", "FALSE").encode(),
        lambda text: f"Nightly results,,\n\n{text},,,\n\n".encode(),
        lambda text: text.replace("Test GPU", "Test\N{NO-BREAK SPACE}GPU").encode(),
    ],
    ids=["bom-crlf", "utf-16-tabs", "decimal-commas", "upper-case", "title-and-blank-rows", "no-break-space"],
)
def test_a_spreadsheets_copy_gives_the_same_frame(clean, save):
    Path("copy.csv").write_bytes(save(clean.read_text()))
    pd.testing.assert_frame_equal(fb.load_results("copy.csv"), fb.load_results(clean))


def test_files_that_are_parsed_as_one_keep_their_own_lines_and_decimal_marks(clean):
    text = clean.read_text()
    copies = {"a": f"Title\n\n{text}", "b": resave(text, ";")}
    copies["c"] = resave(text, ";", lambda cell: re.sub(r"^(\d+)\.(\d+)$", r"\1,\2", cell))
    copies["bad"] = "Title\n" + text.replace("1.25", "fast", 1)
    for name, copy in copies.items():
        Path(name).write_text(copy, newline="")
    expected = pd.concat([fb.load_results(clean)] * 4, ignore_index=True)
    pd.testing.assert_frame_equal(fb.load_results([clean, "a", "b", "c"]), expected)
    with pytest.raises(ValueError, match=r"^bad, line 4: median_ms is 'fast'"):
        fb.load_results([clean, "a", "bad"])


def with_last_column(text, name):
    frame = pd.read_csv(io.StringIO(text), dtype=str)[:2]
    return frame[[*frame.columns.drop(name), name]].to_csv(index=False)


def test_a_missing_last_line_break_is_refused_only_if_it_may_hide_a_cut_number(clean):
    Path("copy.csv").write_text(with_last_column(clean.read_text(), "tflops")[:-3])
    pd.testing.assert_frame_equal(fb.load_results("copy.csv"), fb.load_results(clean)[:2])
    samples = clean.with_name("samples.csv")
    samples.write_text(samples.read_text()[:-2])
    with pytest.raises(ValueError, match=r"samples\.csv may be cut off inside its last time_ms"):
        fb.load_samples(samples)


@pytest.mark.parametrize(
    ("message", "stored", "loaded"),
    [
        ("\t=1+1", "'\t=1+1", "\t=1+1"),
        ("10%\r100%", "10%\\r100%", "10%\\r100%"),
        ("a\0b\x1b[2J\udce9", "a\\x00b\\x1b[2J\\udce9", "a\\x00b\\x1b[2J\\udce9"),
    ],
    ids=["formula", "carriage-return", "unprintable"],
)
def test_an_odd_message_stays_text(message, stored, loaded):
    run = write_run("run", [(row("odd"), Outcome(status="failed", message=message))])
    assert f",failed,{stored}," in (run / "results.csv").read_text()
    assert fb.load_results(run)["message"][0] == loaded


def test_unknown_columns_are_kept(clean):
    frame = pd.read_csv(clean, dtype=str).assign(Watts=[300, 250.5, None], owner=["a", "b", "7"])
    frame.to_csv("more.csv", index=False)
    results = fb.load_results("more.csv")
    assert results["Watts"].sum() == 550.5
    assert list(results["owner"]) == ["a", "b", "7"]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: "", "is empty"),
        (lambda text: "a,b\n1,2\n", "not a results file"),
        (lambda text: text.partition("\n")[0], "no rows"),
        (lambda text: text[: text.index("1.25") + 3], r"line 3: 23 cells under a header of \d+"),
        (lambda text: text[: text.index("second line")], "cut off"),
        (lambda text: with_last_column(text, "low_ms")[:-2], "cut off inside its last low_ms"),
        (lambda text: text.replace("\n1,", "\n2,"), "schema_version 2; upgrade"),
        (lambda text: text.replace("median_ms", "middle"), "lacks the column median_ms"),
        (lambda text: text.replace("1.25", "fast", 1), "line 3: median_ms is 'fast'"),
        (lambda text: text.replace("1.25", '"1,250"', 1), "line 3: median_ms is '1,250'"),
        (lambda text: text.replace(",512,", ",1.024,", 1), "no separator"),
        (lambda text: text.replace("2026-01-02T03:04:05Z", "01/02/2026"), "ISO 8601"),
    ],
)
def test_a_damaged_file_is_named_with_the_cause(clean, damage, message):
    Path("bad.csv").write_text(damage(clean.read_text()))
    with pytest.raises(ValueError, match=rf"^bad\.csv.*{message}"):
        fb.load_results("bad.csv")


def test_a_file_far_too_large_or_a_damaged_description_is_refused(clean):
    with Path("huge.csv").open("wb") as huge:
        huge.truncate(2**36)
    with pytest.raises(ValueError, match="limit of 512 MB"):
        fb.load_results("huge.csv")
    description = clean.with_name("run.json")
    description.write_text(description.read_text().replace("true", '"no"'))
    with pytest.raises(ValueError, match=r"run\.json .* no valid complete"):
        fb.load_results(clean)


def test_a_full_disk_loses_no_finished_row_and_resuming_counts_nothing_twice(monkeypatch):
    planned = row("cudnn")
    folder = folder_for("run", [planned])
    folder.create()
    folder.record(key_of(planned), timed(1, 1))

    def write_half(path, text, **options):
        path.write_bytes(text[: len(text) // 2].encode())
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as full_disk, pytest.raises(OSError, match=r"run/results\.csv: No space"):
        full_disk.setattr(Path, "write_text", write_half)
        folder.record(key_of(planned), timed(50, 50))
    with Path("run/samples.csv").open("a") as samples:
        samples.write("run,cudnn,10")

    folder = folder_for("run", [planned])
    folder.reopen()
    assert [folder.wants(key_of(planned), number) for number in (1, 2)] == [False, True]
    folder.record(key_of(planned), timed(3, 3))
    folder.finish()
    assert list(fb.load_results("run").iloc[0][["median_ms", "rounds", "samples"]]) == [2, 2, 4]
    assert list(pd.read_csv("run/samples.csv")["time_ms"]) == [1, 1, 3, 3]


def test_loading_and_plotting_never_import_torch(clean):
    program = (
        "import atexit, sys; atexit.register(lambda: print('torch' in sys.modules)); import fastrnn_bench.__main__"
    )
    command = [sys.executable, "-c", program, "plot", clean]
    finished = subprocess.run(command, env=UNINSTALLED, capture_output=True, text=True, check=True)
    assert finished.stdout.split() == ["runs/first/lstm-train.png", "False"]
