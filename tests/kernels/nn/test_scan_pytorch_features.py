"""A fused scan among the rest of PyTorch."""

from contextlib import nullcontext

import pytest
import torch
from torch import distributed, nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import fastrnn_kernels as fk
from fastrnn_kernels.compiler.frontend import trees
from tests.kernels.cells import CELLS
from tests.kernels.helpers import assert_close
from tests.kernels.scan_helpers import (
    assert_as_accurate_as_the_loop,
    assert_is_the_loop,
    build_case,
    draw_arguments,
    interpreted_ir,
    ragged,
    run_scan,
    under_autocast,
)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize(("name", "precision"), [("peephole", "bf16"), ("nn.RNNCell", "fp16"), ("sligru", "fp16")])
def test_autocast_gives_the_loop_s_dtypes_and_accuracy(name, precision, fused):
    arguments = build_case(CELLS[name], B=4, H=16, device=fused["device"], dtype=torch.float32)
    scan = under_autocast({"bf16": torch.bfloat16, "fp16": torch.float16}[precision])
    assert_is_the_loop(*arguments)  # a capture that must not be reused
    assert_as_accurate_as_the_loop(arguments[0], [(*arguments[1:], {})], precision, scan)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_replays_the_same_masks(reentrant, fused):
    inner, xs, state = build_case(CELLS["nn.RNNCell"], **fused)
    layer = fk.Scan(lambda x, h: inner(x, nn.functional.dropout(h, 0.3)), engine="triton")
    gradients = []
    for call in lambda xs: checkpoint(layer, xs, state, use_reentrant=reentrant), lambda xs: layer(xs, state):
        torch.manual_seed(3)
        xs = xs.detach().requires_grad_()
        inner.zero_grad()
        call(xs)[0].square().sum().backward()
        gradients.append([leaf.grad for leaf in (xs, *inner.parameters())])
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["peephole", "sligru", "lif_fast_sigmoid"])
def test_second_derivatives_are_the_loop_s(name, fused):
    cell, xs, state = build_case(CELLS[name], B=3, **fused)
    options, leaves = ragged(3, 3, fused["device"]), [xs.requires_grad_(), *cell.parameters()]

    def penalty_gradients(engine):
        ys, last = fk.scan(cell, xs, state, engine=engine, **options)
        loss = ys.square().sum() + trees.leaves(last)[-1].sin().sum()
        penalty = sum(gradient.square().sum() for gradient in torch.autograd.grad(loss, leaves, create_graph=True))
        return dict(enumerate(torch.autograd.grad(penalty, leaves)))

    assert_close(penalty_gradients("triton"), penalty_gradients("torch"), 1e-11 if xs.dtype == torch.float64 else 1e-4)


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        ("peephole", "aot_eager"),
        pytest.param("lif_fast_sigmoid", "eager", marks=pytest.mark.slow),
        pytest.param("lif_boxcar", "aot_eager", marks=pytest.mark.slow),
        pytest.param("ppo", "aot_eager", marks=pytest.mark.slow),
        pytest.param("ppo", "inductor", marks=pytest.mark.gpu),
        pytest.param("slstm", "inductor", marks=pytest.mark.gpu),
    ],
)
def test_torch_compile_makes_one_graph_for_every_length(name, backend, device):
    cell, *_ = build_case(CELLS[name], device=device, dtype=torch.float32)
    counter = CompileCounterWithBackend(backend)
    compiled = torch.compile(fk.scan, fullgraph=True, backend=counter)
    for T in 2, 3, 4:
        arguments = draw_arguments(CELLS[name], T, 5, 5, 12, device, torch.float32)
        assert_is_the_loop(cell, *arguments, scan=compiled, **ragged(T, 5, device))
    assert counter.frame_count == 2  # torch takes T as fixed, until it has seen it change


@pytest.mark.slow
def test_torch_compile_of_a_model_sees_its_changes(fused):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.before, self.cell, self.leak = nn.Linear(5, 5), nn.GRUCell(5, 12), 0.5

        def forward(self, xs, state, engine):
            context = xs.mean(0)
            return fk.scan(lambda x, h: self.cell(x * context, self.leak * h), self.before(xs), state, engine=engine)

    def call(model, xs, state, engine):
        return model(xs, state, engine)

    model, compiled = Model().to(**fused), torch.compile(call, fullgraph=True, backend="aot_eager")
    for B, model.leak in (2, 0.5), (2, 0.25), (3, 0.75):
        arguments = model, torch.randn(2, B, 5, **fused), torch.randn(B, 12, **fused)
        assert_close(run_scan(*arguments, scan=compiled), run_scan(*arguments, scan=call, engine="torch"), 1e-5)


@pytest.mark.slow
def test_torch_compile_with_every_size_dynamic_and_in_both_directions(device):
    arguments = build_case(CELLS["ctrnn"], device=device, dtype=torch.float32)
    for reverse in False, True:
        assert_is_the_loop(*arguments, scan=torch.compile(fk.scan, fullgraph=True, dynamic=True), reverse=reverse)


def test_torch_compile_under_autocast(fused):
    arguments = build_case(CELLS["nn.RNNCell"], device=fused["device"], dtype=torch.float32)
    scan = under_autocast(torch.float16)
    compiled = torch.compile(scan, fullgraph=True, backend="aot_eager")
    ours, eager = run_scan(*arguments, scan=compiled), run_scan(*arguments, scan=scan)
    assert_close(ours, eager, 1e-3)
    assert ours["y0"].dtype == eager["y0"].dtype == torch.float16


def test_torch_compile_unrolls_a_cell_that_cannot_be_fused(fused):
    def cell(x, h):
        return h + x + 0 * torch.poisson(h.detach().abs())

    arguments = cell, torch.randn(2, 3, 4, **fused), torch.randn(3, 4, **fused)
    compiled = torch.compile(fk.scan, fullgraph=True, backend="aot_eager")
    with pytest.warns(UserWarning, match="poisson"):
        assert_close(run_scan(*arguments, scan=compiled, engine="auto"), run_scan(*arguments, engine="torch"), 1e-6)
    with pytest.raises(Exception, match="cannot serve this call: poisson"):
        run_scan(*arguments, scan=compiled)


@pytest.mark.parametrize(("fault", "reason"), [("graph break", "ranching"), ("side effect", "changes a container")])
def test_torch_compile_runs_the_loop_of_a_cell_that_it_cannot_capture(fault, reason, fused):
    seen = []

    def cell(x, h):
        if fault == "graph break":
            return h + x if h.sum() > 0 else h - x
        seen.append(0)
        return h + x

    arguments = cell, torch.randn(3, 2, 4, **fused), torch.randn(2, 4, **fused)
    with pytest.warns(UserWarning, match=reason):
        results = torch.compile(fk.scan, backend="aot_eager")(*arguments)
    assert len(seen) == 3 * (fault == "side effect")
    torch.testing.assert_close(results, fk.scan(*arguments, engine="torch"))


@pytest.mark.filterwarnings("ignore")
def test_transforms_tangents_and_export_get_the_loop(device):
    cell, xs, state = build_case(CELLS["peephole"], device=device, dtype=torch.float32)

    def derivatives(layer):
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(layer(forward_ad.make_dual(xs, xs), state)[0]).tangent
        exported = torch.export.export(layer, (xs, state)).module()
        return tangent, torch.func.grad(lambda xs: layer(xs, state)[0].sum())(xs), exported(xs, state)

    torch.testing.assert_close(derivatives(fk.Scan(cell)), derivatives(fk.Scan(cell, engine="torch")))


def one_rank(rank, fused, folder):
    distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    torch.manual_seed(rank)  # the ranks start apart, and take rank 0's weights
    cell, xs, state = build_case(CELLS["peephole"], **fused)
    parallel = nn.parallel.DistributedDataParallel(fk.Scan(cell, engine="triton"), bucket_cap_mb=1e-4)
    with interpreted_ir() if fused["dtype"] == torch.float64 else nullcontext():
        for _ in range(2):  # an unused parameter would raise the second time
            cell.zero_grad()
            parallel(xs, state)[0].square().sum().backward()
    torch.save((cell, xs, state, [p.grad for p in cell.parameters()]), f"{folder}/{rank}.pt")
    distributed.destroy_process_group()


@pytest.mark.slow
def test_distributed_data_parallel_averages_the_gradients(fused, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(one_rank, (fused, tmp_path), nprocs=2)
    ranks = [torch.load(tmp_path / f"{rank}.pt", weights_only=False) for rank in range(2)]
    cell = ranks[0][0]
    loss = sum(fk.scan(cell, xs, state, engine="torch")[0].square().sum() for _, xs, state, _ in ranks) / 2
    torch.testing.assert_close(ranks[0][3], list(torch.autograd.grad(loss, list(cell.parameters()))))
    torch.testing.assert_close(ranks[0][3], ranks[1][3], rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["slstm", "ppo", "lif_boxcar", "reset_first_gru"])
def test_a_cuda_graph_replays_on_new_inputs_and_weights(name):
    T, B, I, H = 9, 8, 16, 64
    cell, xs, state = build_case(CELLS[name], T, B, I, H, "cuda", torch.float32)
    options = ragged(T, B, "cuda")

    def step():
        ys, last = fk.scan(cell, xs, state, engine="triton", **options)
        results = trees.leaves((ys, last))
        gradients = torch.autograd.grad(sum(y.square().sum() for y in results), list(cell.parameters()))
        return [*(y.detach() for y in results), *gradients]

    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    with torch.cuda.graph(graph):
        replayed = step()
    for _ in range(2):
        with torch.no_grad():
            for tensor in *trees.leaves(xs), *cell.parameters():
                tensor *= 0.9
            options["lengths"].copy_(options["lengths"].roll(1))
        graph.replay()
        torch.testing.assert_close(replayed, step())


@pytest.mark.gpu
def test_a_cached_call_does_not_wait_for_the_gpu():
    inner, xs, state = build_case(CELLS["nn.GRUCell"], 9, 8, 16, 64, "cuda", torch.float32)
    leak, options = torch.tensor(0.5), ragged(9, 8, "cuda")  # torch lets a tensor without axes stay on the CPU

    def cell(x, h):
        return inner(x, leak * h)

    torch.testing.assert_close(*(fk.scan(cell, xs, state, engine=engine) for engine in ("triton", "torch")))
    torch.cuda.set_sync_debug_mode("error")
    try:
        fk.scan(cell, xs, state, engine="triton", **options)[0].sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
