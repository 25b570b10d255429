from pathlib import Path

import pytest

from tests.bench.conftest import bench, in_process, isolated  # noqa: F401

RELEASES = sorted(Path(__file__).with_name("releases").iterdir())


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    """The folder of fixtures that one release wrote."""
    return request.param
