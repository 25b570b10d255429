"""A program that follows the user docs of a release keeps working."""

import json
from pathlib import Path

import pytest

from tests.compatibility import interface
from tests.compatibility.conftest import RELEASES


@pytest.fixture(
    params=[folder for folder in RELEASES if (folder / "interface.json").exists()], ids=lambda folder: folder.name
)
def release(request):
    return request.param


@pytest.fixture
def released(release):
    return json.loads((release / "interface.json").read_text())


def breaks(old, new, find):
    gone = [f"{name} is gone" for name in old if name not in new]
    return gone + [f"{name}: {fault}" for name in old if name in new for fault in find(old[name], new[name])]


def test_every_documented_name_takes_the_calls_that_it_took(released):
    assert breaks(released["signatures"], interface.signatures(), interface.signature_breaks) == []


def test_every_command_takes_the_flags_that_it_took(released):
    assert breaks(released["commands"], interface.commands(), interface.command_breaks) == []


def test_the_replacement_of_fastrnns_takes_the_flags_that_it_took(released, bench):
    assert set(released["flags of fastrnns"]) <= set(interface.flags_in(bench("fastrnns", "--help").stdout))


def test_every_model_and_preset_is_still_listed(released, bench):
    assert set(released["models and presets"]) <= set(interface.listed_names(bench("list").stdout))


def test_every_frame_keeps_its_columns_and_their_types(released, release):
    now = interface.columns(release / "run")
    for frame, columns in released["columns"].items():
        assert {name: now[frame].get(name) for name in columns} == columns, frame


@pytest.mark.parametrize("name", ["github-action-benchmark", "bencher"])
def test_an_export_names_and_measures_its_series_as_it_did(name, release, bench):
    exported = bench("export", release / "history/night5", "--format", name).stdout
    assert json.loads(exported) == json.loads(Path(release, f"{name}.json").read_text())


@pytest.mark.parametrize(
    ("later", "compatible"),
    [
        (lambda a, b=1, more=0, *, c=2, d=3: None, True),
        (lambda a=0, b=1, c=2: None, True),
        (lambda b=1, a=0, *, c=2: None, False),
        (lambda a, *, b=1, c=2: None, False),
        (lambda a, /, b=1, *, c=2: None, False),
        (lambda a, b=5, *, c=2: None, False),
        (lambda a, b=1: None, False),
        (lambda a, b=1, *, c=2, d: None, False),
    ],
)
def test_the_check_of_signatures_allows_additions_and_nothing_else(later, compatible):
    old = interface.parameters(lambda a, b=1, *, c=2: None)
    assert any(interface.signature_breaks(old, interface.parameters(later))) != compatible
