"""The kernels among the rest of PyTorch."""

import pytest
import torch
from torch import distributed, nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import fastrnn_kernels as fk
from tests.kernels.helpers import assert_close, build, inputs_for, run, twin


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["lstm", "ln_gru"])
def test_autocast_computes_in_its_dtype_and_keeps_fp32_gradients(name, dtype, device):
    module = build(name, 8, 24, device)
    x, states = inputs_for(module, 3, 2)
    with torch.autocast(device, dtype):
        assert fk.explain(module, x.to(dtype)).backend.startswith("triton")
        mixed = run(module, x, states)
    assert mixed["y"].dtype == mixed["h"].dtype == dtype and mixed["d_weight_hh_l0"].dtype == torch.float32
    assert_close(mixed, run(twin(module, "triton", dtype), x, states), 0)


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        pytest.param("lstm", "inductor", marks=pytest.mark.slow),
        pytest.param("ln_lstm", "aot_eager", marks=pytest.mark.slow),
        ("indrnn", "aot_eager"),
    ],
)
def test_torch_compile_makes_one_graph_for_every_length(name, backend, device):
    torch.compiler.reset()
    module = build(name, 6, 20, device, bidirectional=True, batch_first=True, zoneout=0.25).eval()
    counter = CompileCounterWithBackend(backend)
    compiled = twin(module, "auto")
    compiled.compile(fullgraph=True, backend=counter)
    for T in 2, 3, 4, 5:
        B = 7 if name != "indrnn" or device == "cuda" else 1  # the interpreter takes IndRNN's rows one by one
        x, states = inputs_for(module, T, B)
        lengths = torch.randint(1, T + 1, (B,), device=device)
        assert_close(run(compiled, x, states, lengths=lengths), run(twin(module), x, states, lengths=lengths), 1e-5)
    assert counter.frame_count == 2  # torch takes T as fixed, until it has seen it change
    assert "run_traced" in counter.graphs[-1].print_readable(print_output=False)
    with torch.no_grad():
        torch.testing.assert_close(compiled(x), twin(module)(x))


def test_torch_compile_with_one_tensor_for_both_states_and_tied_directions(device):
    torch.compiler.reset()
    module = build("lstm", 6, 20, device, num_layers=2, bidirectional=True)
    module.weight_hh_l0_reverse = module.weight_hh_l0
    x, (state, _) = inputs_for(module, 3, 2)
    plain, compiled = twin(module), torch.compile(module, fullgraph=True, backend="aot_eager")
    gradients = [
        torch.autograd.grad(each(x, (state.requires_grad_(),) * 2)[0].sum(), [state, *each.parameters()])
        for each in (compiled, plain)
    ]
    torch.testing.assert_close(*gradients)


def test_torch_compile_with_autocast_and_random_masks(device):
    torch.compiler.reset()
    module = build("gru", 6, 20, device, num_layers=2, dropout=0.2, zoneout=0.2, dropconnect=0.2)
    compiled = twin(module, "triton")
    compiled.compile(fullgraph=True, backend="aot_eager")
    x, states = inputs_for(module, 3, 2)
    with torch.autocast(device, torch.float16):
        assert_close(run(compiled, x, states), run(module, x, states), 2e-3)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["lstm", "ln_gru"])
@pytest.mark.parametrize("way", ["export", "trace"])
def test_an_exported_or_traced_module_keeps_its_gradients(way, name, device):
    if way == "trace" and not hasattr(torch.jit, "trace"):
        pytest.skip("this torch has no torch.jit.trace")
    module = build(name, 5, 24, device, engine="auto")
    x, _ = inputs_for(module, 3, 2)
    program = torch.export.export(module, (x,)).module() if way == "export" else torch.jit.trace(module, (x,))
    ours, plain = (torch.autograd.grad(each(x)[0].sum(), list(each.parameters())) for each in (program, twin(module)))
    torch.testing.assert_close(ours, plain, rtol=1e-4, atol=1e-4)


def test_fake_tensors_get_results_of_the_right_shapes(device):
    with FakeTensorMode():
        module = fk.LSTM(5, 24, 2, bidirectional=True, device=device, engine="triton")
        x = torch.empty(3, 2, 5, device=device, requires_grad=True)
        y, (h, c) = module(x, lengths=torch.tensor([3, 1]))
        y.sum().backward()
    assert [y.shape, h.shape, c.shape, x.grad.shape] == [(3, 2, 48), (4, 2, 24), (4, 2, 24), x.shape]


@pytest.mark.parametrize("options", [{}, {"tracing_mode": "symbolic"}, {"pre_dispatch": True}], ids=str)
@pytest.mark.parametrize("T", [1, 2])
def test_a_graph_from_make_fx_computes_what_the_module_does(T, options, device):
    module = build("gru", 5, 16, device)
    weights, (example, _), (x, _) = dict(module.named_parameters()), *(inputs_for(module, T, 2) for _ in range(2))

    def step(weights, x):
        with torch.set_grad_enabled(T > 1 and "pre_dispatch" not in options):
            y = torch.func.functional_call(module, weights, x)[0]
            return y, torch.autograd.grad(y.sum(), list(weights.values())) if y.requires_grad else ()

    graph = make_fx(step, **options)(weights, example)
    with torch.no_grad():
        traced = graph(weights, x)
    torch.testing.assert_close(traced, step(weights, x))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_replays_the_same_masks(reentrant, device):
    module = build("lstm", 5, 24, device, num_layers=2, zoneout=0.3, dropconnect=0.3)
    x = inputs_for(module, 2, 2)[0].requires_grad_()
    gradients = []
    for call in lambda: module(x)[0], lambda: checkpoint(lambda x: module(x)[0], x, use_reentrant=reentrant):
        torch.manual_seed(3)
        x.grad = None
        module.zero_grad()
        call().square().sum().backward()
        gradients.append([leaf.grad for leaf in (x, *module.parameters())])
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


def one_rank(rank, device, folder):
    distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    torch.backends.cudnn.rnn.fp32_precision = "ieee"
    torch.manual_seed(rank)  # the ranks start apart, and take rank 0's weights
    module = build("ln_lstm", 5, 24, device)
    x, _ = inputs_for(module, 2, 2)
    parallel = nn.parallel.DistributedDataParallel(module)
    for _ in range(2):  # an unused parameter would raise the second time
        module.zero_grad()
        parallel(x)[0].square().sum().backward()
    torch.save((x, module.state_dict(), [p.grad for p in module.parameters()]), f"{folder}/{rank}.pt")
    distributed.destroy_process_group()


@pytest.mark.slow
def test_distributed_data_parallel_averages_the_gradients(device, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(one_rank, (device, tmp_path), nprocs=2)
    (x0, weights, gradients), (x1, _, others) = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    module = build("ln_lstm", 5, 24, device, engine="torch")
    module.load_state_dict(weights)
    (module(torch.cat([x0, x1], 1))[0].square().sum() / 2).backward()
    torch.testing.assert_close(gradients, [p.grad for p in module.parameters()])
    torch.testing.assert_close(gradients, others, rtol=0, atol=0)
