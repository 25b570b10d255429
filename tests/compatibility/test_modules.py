"""Weights and modules that a release saved give the results that they gave."""

import pytest
import torch

import fastrnn_kernels as fk
from tests.compatibility import modules


@pytest.fixture
def stored(release):
    return torch.load(release / "tensors.pt")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def assert_same_results(request, stored):
    def check(name, module):
        # cuDNN has no backward pass in eval mode.
        with torch.backends.cudnn.flags(enabled=False, allow_tf32=False):
            found = modules.results(module.to(request.param), stored["x"].to(request.param))
        torch.testing.assert_close(found, stored["results"][name], rtol=1e-4, atol=1e-5, msg=lambda m: f"{name}: {m}")

    return check


def test_state_dicts_load(stored, assert_same_results):
    for name, state_dict in stored["state_dicts"].items():
        module = modules.BUILDERS[name]()
        module.load_state_dict(state_dict)
        assert list(module.state_dict()) == list(state_dict), name  # optimisers' checkpoints rely on the order
        assert_same_results(name, module)


def test_pickled_modules_load(release, assert_same_results):
    for name, module in torch.load(release / "modules.pt", weights_only=False).items():
        assert repr(module) == repr(modules.BUILDERS[name]())  # the class and the options are kept
        assert_same_results(name, module)


def test_exported_weights_load_and_are_exported_alike(stored):
    for layout, checkpoint in stored["layouts"].items():
        name = modules.LAYOUTS[layout]
        module = modules.BUILDERS[name]()
        fk.load_weights(module, checkpoint, layout)
        torch.testing.assert_close(fk.export_weights(module, layout), checkpoint)
        torch.testing.assert_close(modules.results(module, stored["x"]), stored["results"][name], rtol=1e-4, atol=1e-5)
