"""A converted model among tools that were written for torch's modules. docs/modules.md names each."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.flop_counter import FlopCounterMode

import fastrnn_kernels as fk
from fastrnn_kernels import _compat
from fastrnn_kernels.nn import fallback
from tests.kernels.helpers import assert_close, assert_right, build, inputs_for, run, run_python

needs_torchscript = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no torch.jit.script")


class Classifier(nn.Module):
    def __init__(self, kind=nn.LSTM, H=16):
        super().__init__()
        self.rnn, self.head = kind(4, H, 2), nn.Linear(H, 3)

    def forward(self, x):
        state = self.rnn(x)[1]
        h = state[0] if isinstance(self.rnn, nn.LSTM) else state
        return self.head(h[-1])


class Tagger(nn.Module):
    def __init__(self, kind=nn.LSTM, H=16):
        super().__init__()
        self.rnn = kind(4, H)

    def forward(self, x):
        return self.rnn(x)[0]


class PackedTagger(Tagger):
    def forward(self, x, lengths):
        return pad_packed_sequence(self.rnn(pack_padded_sequence(x, lengths))[0])[0]


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_a_model_that_asks_isinstance_gives_the_same_result_eager_and_compiled(kind, device):
    torch.compiler.reset()
    model, x = Classifier(kind).to(device), torch.randn(2, 3, 4, device=device)
    before = model(x)
    fk.convert(model, engine="triton")
    assert isinstance(model.rnn, kind)
    torch.testing.assert_close(model(x), before)
    torch.testing.assert_close(torch.compile(model, fullgraph=True, backend="aot_eager")(x), before)


COMPILES_ONLY_OURS = """
import sys, torch
{first}
import fastrnn_kernels as fk
assert ("torch._dynamo" in sys.modules) == {imported}
ours, theirs, x = fk.GRU(2, 2), torch.nn.GRU(2, 2), torch.zeros(1, 1, 2)
torch.compile(lambda x: ours(x), fullgraph=True, backend="eager")(x)
assert not torch._dynamo.config.allow_rnn
try:
    torch.compile(lambda x: theirs(x), fullgraph=True, backend="eager")(x)
except torch._dynamo.exc.Unsupported as refusal:
    print(refusal)
"""


@pytest.mark.parametrize("first", ["", pytest.param("import torch._dynamo", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_torch_compile_takes_our_modules_and_treats_torch_s_as_before(first, uninterpreted):
    finished = run_python(COMPILES_ONLY_OURS.format(first=first, imported=bool(first)))
    assert "does not support RNN" in finished.stdout, finished.stderr


def test_a_dynamo_without_the_hook_s_names_is_left_alone(monkeypatch):
    from torch._dynamo.variables import builder

    monkeypatch.delattr(builder.VariableBuilder, "wrap_module")
    _compat.modules.let_dynamo_trace(fk.LSTM)
    assert not hasattr(builder.VariableBuilder, "wrap_module")


def test_an_lstm_has_torch_s_helper_methods():
    lstm, x, order = fk.LSTM(4, 6, proj_size=2), torch.zeros(5, 3, 4), torch.tensor([2, 0, 1])
    h, c = torch.randn(1, 3, 2), torch.randn(1, 3, 6)
    assert lstm.get_expected_cell_size(x, None) == (1, 3, 6)
    torch.testing.assert_close(lstm.permute_hidden((h, c), order), (h[:, order], c[:, order]))
    lstm.check_forward_args(x, (h, c), None)
    with pytest.raises(RuntimeError, match=r"hidden\[1\]"):
        lstm.check_forward_args(x, (h, h), None)


@needs_torchscript
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_traced_model_takes_a_packed_batch_of_another_size(kind):
    model, x = PackedTagger(kind), torch.randn(5, 3, 4)
    other = x[:4, :2], torch.tensor([4, 2])
    expected = model(*other)
    traced = torch.jit.trace(fk.convert(model), (x, torch.tensor([5, 3, 1])))
    torch.testing.assert_close(traced(*other), expected)


@pytest.mark.gpu
@needs_torchscript
@pytest.mark.filterwarnings("ignore")
def test_a_traced_model_takes_another_length_at_a_size_that_eager_calls_keep_from_cudnn():
    model, x = Tagger(nn.GRU, 40).cuda().half(), torch.randn(7, 3, 4).cuda().half()
    traced = torch.jit.trace(fk.convert(model), (x[:4],), check_trace=False)
    assert traced(x).shape == (7, 3, 40) and "aten::gru" in str(traced.inlined_graph)


@pytest.mark.filterwarnings("ignore")
def test_an_exported_model_gives_the_same_result():
    model, x = Classifier(), torch.randn(5, 3, 4)
    before = model(x)
    torch.testing.assert_close(torch.export.export(fk.convert(model), (x,)).module()(x), before)


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_dynamic_quantisation_names_revert_and_works_after_it():
    model = fk.convert(Tagger())
    with pytest.warns(UserWarning, match=r"quantisation skips.*revert"):
        torch.ao.quantization.quantize_dynamic(model, {nn.LSTM})
    quantised = torch.ao.quantization.quantize_dynamic(fk.revert(model), {nn.LSTM})
    assert isinstance(quantised.rnn, torch.ao.nn.quantized.dynamic.LSTM)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("tool", ["fx", pytest.param("script", marks=needs_torchscript)])
def test_a_tracer_that_cannot_take_our_modules_names_revert_and_works_after_it(tool):
    capture = torch.fx.symbolic_trace if tool == "fx" else torch.jit.script
    model, x = fk.convert(Tagger()), torch.randn(5, 3, 4)
    expected = model(x)
    with pytest.raises((TypeError, RuntimeError), match="revert"):
        capture(model)
    torch.testing.assert_close(capture(fk.revert(model))(x), expected)


@pytest.mark.parametrize("frozen", ["", "weight_hh", "weight_ih_l0"])
def test_the_flop_count_is_torch_s(frozen, device, monkeypatch):
    def flops(model):
        with FlopCounterMode(display=False) as counter:
            model(torch.zeros(3, 2, 4, device=device))[0].sum().backward()
        return counter.get_total_flops()

    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)  # whose operator torch does not count
    gru = nn.GRU(4, 8, 2, bidirectional=True, device=device)
    for name, parameter in gru.named_parameters():
        parameter.requires_grad_(not frozen or frozen not in name)
    assert flops(fk.convert(gru, engine="triton")) == flops(gru) > 0


@pytest.mark.parametrize("fullgraph", [False, True])
def test_without_the_kernels_a_compiled_model_runs_torch_s_operator_unless_the_graph_may_not_break(
    fullgraph, uninterpreted
):
    torch.compiler.reset()
    model, x = Tagger(), torch.randn(5, 3, 4)
    expected = model(x)
    with fk.record_routes() as routes:
        torch.testing.assert_close(torch.compile(fk.convert(model), fullgraph=fullgraph, backend="eager")(x), expected)
    assert [route.backend for route in routes] == ["torch"] * (not fullgraph)


@pytest.mark.parametrize(
    ("cuda", "capability", "backend"), [("13", 75, "cudnn"), (None, 90, "cudnn"), ("13", 90, "torch-loop")]
)
def test_only_the_cards_on_which_cudnn_is_wrong_are_kept_from_it(cuda, capability, backend, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(fallback, "capability", lambda device: capability)
    x = SimpleNamespace(is_cuda=True, device="cuda")
    call = SimpleNamespace(x=x, lengths=None, resets=None, autocast=False, dtype=torch.float16)
    assert fallback.backend(fk.LSTM(4, 200), call) == backend


@pytest.mark.parametrize("name", ["lstm", "gru"])
def test_a_bias_of_none_in_one_direction_counts_as_zero(name, device):
    module = build(name, 4, 16, device, bidirectional=True)
    x, states = inputs_for(module, 2, 2)
    nn.init.zeros_(module.bias_hh_l0_reverse).requires_grad_(False)
    expected = run(module, x, states)
    module.bias_hh_l0_reverse = None
    assert_close(run(module, x, states), expected, 0)
    assert_right(module, x, states)
