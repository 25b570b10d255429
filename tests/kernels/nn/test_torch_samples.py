"""The sample inputs and the error inputs of torch's own tests of nn.LSTM, nn.GRU and nn.RNN."""

import pytest
import torch
from torch import nn

import fastrnn_kernels as fk
from fastrnn_kernels._compat.triton import INTERPRETED
from tests.kernels.helpers import flat

PAIRS = pytest.mark.parametrize(("ours", "theirs"), [(fk.LSTM, nn.LSTM), (fk.GRU, nn.GRU), (fk.RNN, nn.RNN)])
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


@pytest.fixture(scope="module")
def infos():
    """Importing torch's test suite takes seconds, and freezes its backend flags for the rest of the process."""
    with torch.backends.__allow_nonbracketed_mutation():
        from torch.testing._internal.common_modules import module_db
    return {info.module_cls: info for info in module_db}


def results(module, call):
    outputs = flat(module(*call.args, **call.kwargs))
    loss = sum(output.sin().sum() for output in outputs.values())
    return outputs, torch.autograd.grad(loss, list(module.parameters()))


@PAIRS
@pytest.mark.parametrize("engine", ["auto", "torch"])
def test_every_sample_gives_torch_s_results(ours, theirs, engine, infos):
    device = "cuda" if torch.cuda.is_available() and not INTERPRETED else "cpu"
    info = infos[theirs]
    samples = info.module_inputs_func(info, device, torch.float32, requires_grad=False, training=True)
    assert samples
    for sample in samples:
        args, kwargs = sample.constructor_input.args, sample.constructor_input.kwargs
        expected, module = theirs(*args, **kwargs).to(device), ours(*args, **kwargs, engine=engine).to(device)
        module.load_state_dict(expected.state_dict())
        call = sample.forward_input
        torch.testing.assert_close(results(module, call), results(expected, call), rtol=1e-4, atol=1e-4)


@PAIRS
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_every_error_input_raises_torch_s_error(ours, theirs, dtype, infos):
    info = infos[theirs]
    errors = info.module_error_inputs_func(info, "cpu", dtype, requires_grad=False, training=True)
    assert errors
    for error in errors:
        make, call = error.module_error_input.constructor_input, error.module_error_input.forward_input
        with pytest.raises(error.error_type, match=error.error_regex):
            module = ours(*make.args, **make.kwargs)
            if call is not None:
                module(*call.args, **call.kwargs)
