"""In the rows engine, large matrices have product programs of their own, with which the row programs exchange."""

import math

import pytest
import torch
from torch import nn

import fastrnn_kernels as fk
from fastrnn_kernels._compat.triton import INTERPRETED
from fastrnn_kernels.engines.rows import engine, tiling, weight_tiles
from fastrnn_kernels.engines.rows.weight_tiles import Weight
from fastrnn_kernels.gpu import RESERVED_SMS, Gpu
from fastrnn_kernels.nn import scan_capture
from fastrnn_kernels.planning import planner
from fastrnn_kernels.planning.scans import Bids
from fastrnn_kernels.sizes import KB, MB
from tests.kernels.engines.scheduler import run_programs_in_turn
from tests.kernels.helpers import DTYPES
from tests.kernels.scan_helpers import (
    assert_as_accurate_as_the_loop,
    assert_is_the_loop,
    ragged,
    run_scan,
    under_autocast,
)
from tests.kernels.stub_driver import GPUS, pretend

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, of what is computed in padding
slow = pytest.mark.slow


class Chooser(nn.Module):
    """Two products are in flight together, and one matrix serves two products with a softmax between them."""

    def __init__(self, H, K):
        super().__init__()
        self.up, self.down, self.side = nn.Linear(H, K), nn.Linear(K, H), nn.Linear(H, H)

    def forward(self, x, h):
        weights = (4 * self.up(h + x)).softmax(-1)
        h = torch.tanh(self.down(8 * weights) + self.side(h))
        return h, torch.tanh(h + self.side(h * x))


def case(T, B, H, K, device, dtype=torch.float32):
    xs, state = torch.randn(T, B, H), torch.randn(B, H)
    return Chooser(H, K).to(device, dtype), xs.to(device, dtype), state.to(device, dtype)


def explain(cell, xs, state):
    return fk.explain(fk.Scan(cell), xs, state)


@pytest.fixture(autouse=True)
def new_fusions(monkeypatch):
    monkeypatch.setattr(scan_capture, "_fusions", {})


@pytest.fixture
def exchanging(monkeypatch, poisoned_memory, quicker_interpreter):
    """Every matrix is then large. The function that is returned gives the interpreter a GPU of that size."""
    offered = tiling.with_product_programs

    def winning(passes, *conditions):
        best = min(offered(passes, *conditions), key=lambda own: (-len(own.room.matrices), own.microseconds))
        return [best._replace(microseconds=0)]

    def with_multiprocessors(count):
        if INTERPRETED:
            run_programs_in_turn(monkeypatch)
            monkeypatch.setattr(planner, "gpu_for", lambda device: Gpu(80, count, 160 * KB, 40 * MB))

    monkeypatch.setattr(Bids, "of_cell", lambda bids, own: math.inf)
    monkeypatch.setattr(tiling, "MIN_LARGE_MATRIX", 0)
    monkeypatch.setattr(tiling, "with_product_programs", winning)
    return with_multiprocessors


@pytest.mark.parametrize(
    ("B", "K", "multiprocessors"),
    [
        (2, 40, 5),
        pytest.param(1, 130, 12, marks=slow),  # products that are cut by their columns and by their sums
        pytest.param(11, 300, 8, marks=slow),  # two blocks of rows, four rows in a program, and a tile in two parts
    ],
)
def test_row_programs_and_product_programs_wait_for_each_other(B, K, multiprocessors, device, exchanging):
    exchanging(multiprocessors)
    arguments = case(2, B, 35, K, device)
    assert "product programs" in explain(*arguments).reason
    assert_is_the_loop(*arguments, **(ragged(2, B, device) | {"reverse": True} if B > 2 else {}))


@slow
def test_an_infinite_operand_spoils_only_its_own_row(device, exchanging):
    exchanging(4)
    layer, xs = nn.Linear(40, 40).to(device), torch.randn(1, 3, 40, device=device)
    xs[0, 0, 3], xs[0, 1] = math.inf, 1e30 * xs[0, 1]

    def cell(x, h):
        return layer(h.softmax(1) + x)

    with torch.no_grad():
        ours, loop = (fk.scan(cell, xs, xs[0, 2].expand(3, 40), engine=name)[0] for name in ("triton", "torch"))
    assert ours[0, 0].isinf().all()
    torch.testing.assert_close(ours, loop, rtol=1e-3, atol=1e-5)


@slow
def test_rows_and_columns_of_any_size_keep_their_bits(device, exchanging):
    """Every term of a sum is about as large as the others, in both passes."""
    exchanging(4)
    rows, columns = (2.0 ** torch.randint(-24, 24, (40,), device=device) for _ in range(2))
    plain, xs = torch.randn(40, 40, device=device) / 6, torch.randn(2, 3, 40, device=device)

    def results(dtype, engine):
        weight, h = (rows[:, None] * plain * columns).to(dtype), xs[0].to(dtype).requires_grad_()

        def cell(x, h):
            return torch.tanh(((h.softmax(1) + x) / columns) @ weight.T / rows)

        ys, _ = fk.scan(cell, xs.to(dtype), h, engine=engine)
        return [ys.double(), torch.autograd.grad(ys, h, xs.to(dtype))[0].double()]

    torch.testing.assert_close(results(torch.float32, "triton"), results(torch.float64, "torch"), rtol=0, atol=2e-6)


@pytest.mark.parametrize("programs", [12, 13, 40, 132])
def test_the_tiles_fit_their_programs(programs):
    weights = [Weight(1030, 200, "fp32"), Weight(38, 500, "fp16", products=4)]
    tiles = weight_tiles.share_out(weights, programs, 227 * KB)
    assert (tiles is None) == (programs < 14)
    assert tiles is None or sum(own.programs for own in tiles) <= programs


@pytest.mark.parametrize(
    ("B", "H", "backend", "reason"),
    [
        (16, 600, "triton-rows", "product programs"),
        (16, 1300, "cuda-graph", "19.3 MiB of weights"),
        pytest.param(256, 600, "cuda-graph", "the batch is so large", marks=slow),
    ],
)
def test_the_engine_declines_too_many_weights_or_rows(B, H, backend, reason, uninterpreted, monkeypatch):
    pretend(GPUS["H100"], "fp32", monkeypatch)
    route = explain(*case(2, B, H, H, "cpu"))
    assert route.backend == backend and reason in route.reason


@slow
def test_a_step_with_product_programs_bids_its_own_estimate(uninterpreted, monkeypatch):
    """Only a row program's own matrices take longer than estimated."""
    pretend(GPUS["H100"], "fp32", monkeypatch)
    monkeypatch.setattr(engine, "OWN_PRODUCTS", math.inf)
    monkeypatch.setattr(Bids, "of_cell", lambda bids, own: 1e6)
    cell = nn.GRUCell(600, 600)
    assert "product programs" in explain(cell, torch.randn(2, 4, 600), torch.randn(4, 600)).reason


def test_a_second_launch_passes_an_address_for_each_tensor_of_the_first(uninterpreted, monkeypatch):
    driver, arguments = pretend(GPUS["H100"], "fp32", monkeypatch), case(2, 2, 5, 5, "cpu")
    with torch.no_grad():
        for _ in range(2):
            fk.scan(*arguments, engine="triton")
    first, second = (launch.args for launch in driver.launches if launch.function == "forward")
    assert [type(x) for x in second] == [int] * len(first)


@slow
@pytest.mark.parametrize("gpu", GPUS)
def test_the_kernels_compile_and_fit_on_every_architecture(gpu, uninterpreted, monkeypatch):
    driver = pretend(GPUS[gpu], "fp32", monkeypatch)
    dtype = torch.bfloat16 if gpu in ("RTX 4090", "B200") else torch.float32
    run_scan(*case(2, 5, 600, 600, "cpu", dtype))
    launches = [launch for launch in driver.launches if launch.function in ("forward", "backward")]
    assert len(launches) == 2
    for launch in launches:
        assert launch.metadata.launch_cooperative_grid and 5 < launch.grid[0] <= GPUS[gpu].multiprocessors
        assert launch.metadata.shared <= GPUS[gpu].shared_bytes and not launch.metadata.tmem_size


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("B", "H", "K", "precision"),
    [
        (1, 130, 70, "fp32"),
        (13, 333, 1030, "fp32"),
        (100, 257, 513, "fp32"),
        (9, 500, 700, "fp16"),
        (20, 300, 300, "bf16"),
        (8, 700, 520, "tf32"),
    ],
)
def test_awkward_sizes_are_as_accurate_as_the_loop(B, H, K, precision, exchanging):
    cell = case(1, B, H, K, "cuda")[0]
    calls = [(*case(9, B, H, K, "cuda")[1:], ragged(9, B, "cuda") if B == 13 else {}) for _ in range(3)]
    torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
    scan = fk.scan if precision in ("fp32", "tf32") else under_autocast(DTYPES[precision])
    assert_as_accurate_as_the_loop(cell, calls, precision, scan)


@pytest.mark.gpu
def test_a_thousand_repeats_give_the_same_bits(exchanging):
    arguments = case(9, 13, 333, 1030, "cuda")
    first = run_scan(*arguments)
    for _ in range(1000):
        assert all(map(torch.equal, first.values(), run_scan(*arguments).values()))


@pytest.mark.gpu
def test_a_replayed_graph_does_not_take_the_last_replay_s_words(exchanging):
    """With one step, they would all have the right tag."""
    cell, xs, state = case(1, 13, 333, 1030, "cuda")
    with torch.no_grad():
        fk.scan(cell, xs, state)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            ys, _ = fk.scan(cell, xs, state)
        for _ in range(2):
            xs.normal_()
            graph.replay()
            assert torch.equal(ys, fk.scan(cell, xs, state)[0])


@pytest.mark.gpu
def test_a_later_call_is_planned_for_the_multiprocessors_that_it_may_use(monkeypatch):
    arguments = case(2, 4, 600, 600, "cuda")
    assert explain(*arguments).backend == "triton-rows"
    monkeypatch.setenv(RESERVED_SMS, str(torch.cuda.get_device_properties(0).multi_processor_count - 8))
    assert explain(*arguments).backend == "cuda-graph"
