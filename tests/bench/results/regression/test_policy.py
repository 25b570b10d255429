"""`bench gate --rules`, and accepting only some failures."""

from pathlib import Path

import pytest

from tests.bench.results.regression.nights import timed_row, write_night

GATE = "gate", "new", "--history", "history"


def models(jit, triton_eager, triton_graph):
    return [timed_row("jit", jit), timed_row("triton", triton_eager), timed_row("triton", triton_graph, launch="graph")]


@pytest.fixture(autouse=True)
def history(isolated):
    for night in range(6):
        write_night(f"history/{night}", night, models(1.0, 1.0, 1.0))


@pytest.mark.parametrize(
    ("times", "headline"),
    [
        ((1.0, 1.15, 1.0), "PASS: nothing got worse"),
        ((1.0, 1.25, 1.0), "FAIL: 1 of 3 series got worse (triton)"),
        ((1.0, 1.0, 1.03), "FAIL: 1 of 3 series got worse (triton)"),
        ((2.0, 1.0, 1.0), "PASS, with a warning: 1 of 3 series got worse (jit)"),
    ],
)
def test_rules_set_thresholds_and_warnings_and_a_later_one_wins(bench, times, headline):
    Path("rules.toml").write_text(
        '[[rule]]\nmatch = "*"\nthreshold = "2%"\n'
        '[[rule]]\nmatch = "tri*, Launch=EAGER, hidden-size=512"\nthreshold = 0.2\n'
        '[[rule]]\nmatch = "jit"\nwarn_only = true\n'
        '[[rule]]\nmatch = "gone"\nwarn_only = true\n'
    )
    write_night("new", 9, models(*times))
    finished = bench(*GATE, "--rules", "rules.toml")
    assert (finished.status, finished.stdout.splitlines()[0]) == (headline.startswith("FAIL"), headline)
    assert "'gone' matches no series" in finished.stderr
    assert bench("report", "history", "new", "--rules", "rules.toml").status == 0
    assert headline in Path("report.html").read_text()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "[[rule]]"),
        ('[rule]\nmatch = "jit"', "[[rule]]"),
        ('[[rule]]\nmatch = "jit"', "neither threshold nor warn_only"),
        ("[[rule]]\nwarn_only = true", "needs a pattern"),
        ('[[rule]]\nmatch = "jit"\ntreshold = 5', "Did you mean 'threshold'?"),
        ('[[rule]]\nmatch = "lanch=eager"\nthreshold = 5', "Did you mean 'launch'?"),
        ('[[rule]]\nmatch = "jit"\nthreshold = "-5%"', "neither a percentage"),
        ('[[rule]]\nmatch = "jit"\nwarn_only = "no"', "true or false"),
        ('[[rule]]\nmatch = "jit"\nthreshold = 5\n' * 1001, "the limit is 1,000"),
        ("a = " + "[" * 5000 + "]" * 5000, "nested too deeply"),
    ],
    ids=lambda value: value[-20:],
)
def test_bad_rules_are_refused_with_the_cause(bench, text, cause):
    Path("rules.toml").write_text(text)
    write_night("new", 9, models(1.0, 1.0, 1.0))
    finished = bench(*GATE, "--rules", "rules.toml")
    assert finished.status == 2 and finished.stderr.startswith("Error: rules.toml") and cause in finished.stderr


def test_only_the_named_failures_are_accepted(bench):
    write_night("new", 9, models(1.5, 1.5, 1.5))
    assert bench(*GATE, "--only", "jit").status == bench(*GATE, "--accept", "why", "--only", "jti").status == 2
    assert not Path("history/accepted").exists()

    finished = bench(*GATE, "--accept", "half\rof it", "--only", "jit", "--only", "launch=graph")
    assert finished.status == 1 and "1 of 3 series got worse (triton)" in finished.stdout
    for night, eager_ms, status in (10, 1.5, 1), (11, 1.0, 0):
        write_night("new", night, models(1.5, eager_ms, 1.5))
        assert bench(*GATE).status == status
