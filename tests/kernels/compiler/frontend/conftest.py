import pytest

from tests.kernels.scan_helpers import interpreted_ir


@pytest.fixture(autouse=True)
def steps_run(uninterpreted):
    """The front end is tested without the kernels, in fp64. This is the list of the steps that have run."""
    with interpreted_ir() as ran:
        yield ran
