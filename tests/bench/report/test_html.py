"""The HTML report, from made-up results."""

import base64
import re
from html.parser import HTMLParser
from pathlib import Path

from tests.bench.results.helpers import row
from tests.bench.results.regression.nights import HOSTILE, describe, rivals, timed_row, write_history, write_night


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += f"{data.strip()}\n" * bool(data.strip())

    def values(self, attribute):
        return [attributes[attribute] for _, attributes in self.tags if attribute in attributes]


def test_the_report_needs_nothing_else_and_text_stays_text(bench):
    sweep = [timed_row(HOSTILE, size / 100, hidden_size=size, rel_error=3e-4) for size in (100, 200)]
    write_night("run", 0, [*sweep, row("bad", status="wrong", message=HOSTILE)], device_name=HOSTILE)
    assert bench("report", "run/results.csv", "--out", "out/report.html").status == 0
    page = Page("out/report.html")
    assert "script" not in [tag for tag, _ in page.tags]
    assert all(address.startswith(("#", "data:")) for address in page.values("href") + page.values("src"))
    for expected in (f"{HOSTILE}\n1\n2.00", "100\n3.0e-04", f"bad: wrong: {HOSTILE}", "2.11.0"):
        assert expected in page.text
    (image,) = page.values("src")
    assert b"hidden size H" in base64.b64decode(image.partition(",")[2])


def test_the_report_marks_regressions_but_tells_apart_what_was_cleared_or_accepted(bench):
    write_history([1.0] * 6 + [1.3, 1.0, 1.2, 1.2, 1.2, 1.5])
    spike, step = (f"history/{night * 37}" for night in (6, 9))
    (write_night("again", 6, rivals()) / "results.csv").rename(f"{spike}/confirmations.csv")
    assert bench("gate", step, "--history", "history", "--accept", "on purpose").status == 0
    assert bench("report", "history").status == 0
    page = Page("report.html")
    assert page.values("data-verdict") == ["cleared", "slower", "accepted", "slower"]
    assert "2026-01-10: accepted, on purpose" in page.text
    assert re.search(r"FAIL: .*\(triton\)", page.text)


def test_more_memory_is_marked_on_a_chart_of_memory(bench):
    write_history([1.0] * 3)
    write_night("history/last", 9, rivals(0.5, peak_mem_mb=150.0))
    assert bench("report", "history").status == 0
    charts = re.findall(r"<figure.*?</figure>", Path("report.html").read_text(), re.DOTALL)
    (marked,) = (chart for chart in charts if "<circle" in chart)
    assert len(charts) == 3 and "150 MiB" in marked and "more memory, +50.0%" in marked


def checked(model, ms, **changes):
    return timed_row(model, ms, rel_error=3e-4, **changes)


def test_the_answer_comes_first_and_a_newer_run_hides_no_model(bench):
    write_night("runs/all", 0, [checked("cudnn", 4.0, speedup=1), checked("jit", 8.0, speedup=0.5), checked("py", 9.0)])
    board = [
        checked(model, ms * scale, speedup=3 / ms, hidden_size=size, case_name=f"H{size}", precision=precision)
        for size in (128, 256, 512)
        for precision, scale in [("tf32", 1), ("bf16", 0.5)]
        for model, ms in [("cudnn", 3.0), ("triton", 1.0)]
    ]
    write_night("runs/board", 1, board)
    assert bench("report", "runs").status == 0
    page = Page("report.html")
    assert " ".join(page.values("id")) == "scoreboards ranking case-2 index case-1 case-3 case-4 history machine"
    assert {address[1:] for address in page.values("href") if address[0] == "#"} <= set(page.values("id"))
    assert "3.00×\ngeometric mean of 6 ratios" in page.text

    # Each ranking holds one run, so that its times fit its speed-ups.
    before, earlier, later, *_ = " ".join(page.text.split()).split("against cudnn ")
    assert "Run night0, 3 rounds, torch 2.11.0, Triton 3.6.0 forward" in before
    assert earlier.startswith("tf32 cudnn 1 4.00 ±0.0% 1.00× jit 2 8.00 ±0.0% 0.50× py 3 9.00 ±0.0% Throughput")
    assert later.startswith("tf32 bf16 triton 1 1.00 ±0.0% 3.00× 1 0.500 ±0.0% 3.00× cudnn 2 3.00")
    assert "triton tf32 6.40M 10.0 80.5 100 3.0e-04" in later


def test_a_run_with_other_plugins_does_not_join_the_history(bench):
    for night, (ms, plugins) in enumerate([(1.0, []), (0.1, ["other_code.py"]), (1.0, [])]):
        describe(write_night(f"runs/{night}", night, rivals(ms)), night, options={"plugin": plugins})
    assert bench("report", "runs").status == 0
    page = Page("report.html")
    assert "PASS" in page.text and "against 1 earlier run," in page.text and "Runs night0, night2," in page.text
    assert "lstm on Test GPU with other_code.py" in page.text


def test_a_night_that_lacks_a_model_gets_the_gates_verdict_first(bench):
    write_history([1.0] * 3)
    write_night("history/last", 9, rivals()[:1])
    assert bench("report", "history").status == 0
    page = Page("report.html")
    assert page.values("id")[0] == "verdict" and "1 vanished" in page.text


def test_a_case_without_any_time_is_still_reported(bench):
    write_night("run", 0, [row("big", status="oom", message="too large")])
    assert bench("report", "run").status == 0
    assert "big\noom" in Page("report.html").text
