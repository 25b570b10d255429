"""What only a GPU can show."""

import pytest
import torch
from torch import nn

import fastrnn_kernels as fk
from fastrnn_kernels import _compat
from tests.kernels.helpers import as_state, assert_close, build, error, flat, inputs_for, run, run_python, twin

pytestmark = pytest.mark.gpu


def step(module, x, dy, **call):
    y = module(x, **call)[0]
    return [y.detach(), *torch.autograd.grad(y, [x, *module.parameters()], dy)]


def prepared(name, precision, T, B, H, **options):
    module = build(name, 32, H, "cuda", precision, **options)
    x = inputs_for(module, T, B)[0].requires_grad_()
    return module, x, x.new_empty(T, B, H).normal_()


@pytest.mark.parametrize(("name", "precision"), [("lstm", "bf16"), ("ln_lstm", "tf32"), ("ln_gru", "fp32")])
def test_a_thousand_repeats_give_identical_bits(name, precision):
    args = prepared(name, precision, 20, 37, 264)
    first, differences = step(*args), torch.zeros((), dtype=torch.int64, device="cuda")
    for _ in range(1000):
        differences += sum((a != b).sum() for a, b in zip(first, step(*args), strict=True))
    assert differences.item() == 0


@pytest.mark.parametrize("warm_up", [1, 2])
@pytest.mark.parametrize("engine", ["cluster", "gluon", "tiled", "streamed", "stepwise"])
def test_graph_replay_reads_new_inputs_and_draws_new_masks(engine, warm_up, force_engine):
    force_engine(engine)
    with torch.cuda.stream(torch.cuda.Stream()):
        module, x, dy = prepared("lstm", "fp16", 10, 9, 200, zoneout=0.3)
        lengths = torch.full((9,), 10, device="cuda")
        for _ in range(warm_up):
            step(module, x, dy, lengths=lengths)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
            replayed = step(module, x, dy, lengths=lengths)
        x.data.normal_()
        lengths.random_(0, 11)
        torch.manual_seed(5)
        graph.replay()
        torch.manual_seed(5)
        expected = step(module, x, dy, lengths=lengths)
        torch.testing.assert_close(replayed, expected, rtol=0, atol=0)
        graph.replay()
        assert not torch.equal(replayed[0], expected[0])


def test_two_streams_at_once_without_host_synchronisation():
    """Each launch fills the chip, so the two must not be given half of it each."""
    jobs = [prepared("lstm", "bf16", 50, 64, 512) for _ in range(2)]
    lengths = torch.randint(0, 51, (64,))
    expected = [step(*job, lengths=lengths) for job in jobs]
    streams = [torch.cuda.Stream() for _ in jobs]
    torch.cuda.synchronize()
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = []
        for _ in range(10):
            for stream, job in zip(streams, jobs, strict=True):
                with torch.cuda.stream(stream):
                    torch.cuda._sleep(5_000_000)  # lets work queue up on both
                    results.append(step(*job, lengths=lengths))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    torch.testing.assert_close(results, expected * 10, rtol=0, atol=0)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_device_that_is_not_current():
    module = build("lstm", 8, 200, "cuda:1")
    args = inputs_for(module, 5, 3)
    assert_close(run(module, *args), run(twin(module), *args), 1e-5)
    assert torch.cuda.current_device() == 0


def test_lengths_on_the_gpu_are_clamped():
    module, x, dy = prepared("lstm", "fp16", 10, 3, 200)
    wild, tame = (torch.tensor(values, device="cuda") for values in ([-4, 2**40, 5], [0, 10, 5]))
    torch.testing.assert_close(step(module, x, dy, lengths=wild), step(module, x, dy, lengths=tame), rtol=0, atol=0)


@pytest.mark.parametrize(("cudnn", "matmul"), [("tf32", "ieee"), ("ieee", "tf32")])
def test_tf32_follows_cudnn_s_switch_in_every_product(cudnn, matmul):
    module = build("lstm", 256, 256, "cuda")
    args = inputs_for(module, 8, 32)
    exact = run(twin(module, dtype=torch.float64), *args)
    torch.backends.cudnn.rnn.fp32_precision = torch.backends.cuda.matmul.fp32_precision = cudnn
    agreeing = run(module, *args)
    torch.backends.cuda.matmul.fp32_precision = matmul
    assert_close(run(module, *args), agreeing, 0)
    assert all((error(agreeing[name], exact[name]) > 1e-5) == (cudnn == "tf32") for name in exact)
    assert torch.backends.cuda.matmul.fp32_precision == matmul


def test_no_new_length_and_few_new_batches_compile(monkeypatch):
    import triton

    module, x, dy = prepared("gru", "fp16", 5, 2, 96)
    step(module, x, dy)
    compiled = []
    monkeypatch.setattr(triton.knobs.compilation, "listener", lambda **details: compiled.append(details))
    for T, B in (1, 1), (16, 3), (17, 16), (64, 7):
        step(module, x.new_ones(T, B, 32).requires_grad_(), x.new_ones(T, B, 96))
    assert not compiled
    step(*prepared("gru", "fp16", 5, 2, 97))
    assert compiled


def test_seventy_thousand_steps_and_buffers_past_two_to_the_31():
    """The sequence is reset for its last steps, which must then match a short run."""
    T, B, H, tail = 70_000, 64, 128, 20
    if torch.cuda.mem_get_info()[0] < 24 * 2**30:
        pytest.skip("needs 24 GiB of free GPU memory")
    module, x, dy = prepared("lstm", "bf16", T, B, H)
    resets = torch.zeros(T, B, dtype=torch.bool, device="cuda")
    resets[-tail] = True
    dy[:-tail] = 0
    long = step(module, x, dy, resets=resets)
    short = step(module, x[-tail:].detach().requires_grad_(), dy[-tail:], resets=resets[-tail:])
    for whole, part in zip([long[0][-tail:], long[1][-tail:], *long[2:]], short, strict=True):
        assert error(whole, part.double()) < 2**-7


@pytest.mark.usefixtures("force_engine")  # so that --engine leaves the choice to the planner
@pytest.mark.parametrize(("theirs", "H", "options"), [(nn.LSTM, 2500, {}), (nn.LSTM, 4000, {"proj_size": 2000})])
def test_a_fallback_to_cudnn_is_labelled_and_right(theirs, H, options):
    theirs = theirs(8, H, device="cuda", **options)
    ours = fk.convert(theirs).eval()
    x, states = inputs_for(ours, 3, 2)
    assert fk.explain(ours, x).backend == "cudnn"
    assert_close(run(ours, x, states), run(theirs, x, states), 1e-6)


def test_no_call_that_cudnn_gets_wrong_is_sent_to_it(monkeypatch):
    monkeypatch.setattr(_compat.triton, "TRITON_MISSING", "there is no Triton")
    module = fk.LSTM(40, 40, device="cuda", dtype=torch.float16)
    x, states = inputs_for(module, 5, 8)
    assert fk.explain(module, x).backend == "torch-loop"
    exact = twin(module, dtype=torch.float64)(x.double(), as_state([state.double() for state in states]))
    assert_close(flat(module(x, as_state(states))), flat(exact), 4e-3)


LOSE_A_PROGRAM = """
import sys, torch, fastrnn_kernels as fk
from fastrnn_kernels.planning import planner
from fastrnn_kernels.runtime import launch
whole = launch.launch
def one_program_short(builder, kernel, grid, *args):
    object.__setattr__(args[-1].config, "max_spins", 1 << 16)
    whole(builder, kernel, (grid[0] - 1, *grid[1:]), *args)
launch.launch = one_program_short
planner.ENGINES = [engine for engine in planner.ENGINES if engine.name in sys.argv[1:]]
fk.LSTM(8, 200).cuda().half()(torch.ones(3, 2, 8).cuda().half())
torch.cuda.synchronize()
"""


@pytest.mark.parametrize("engines", [("gluon", "hopper"), ("tiled",), ("streamed",)])
def test_a_wait_for_a_lost_program_ends_in_an_error(engines):
    finished = run_python(LOSE_A_PROGRAM, *engines)
    assert finished.returncode != 0 and "CUDA error" in finished.stderr, finished.stderr
