"""The GEMMs, against stubs of cuBLAS and on a GPU."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

from fastrnn_kernels import _compat
from fastrnn_kernels.runtime import cublas, cublas_lt, gemm, padding, prepared, small_gemm
from tests.kernels.helpers import assert_as_accurate_as_torch, assert_right, build, inputs_for
from tests.kernels.stub_cublas import StubCublas, StubCublasLt
from tests.kernels.stub_driver import STREAM


@pytest.fixture
def stub_cublas(monkeypatch):
    stub = StubCublas()
    monkeypatch.setattr(cublas, "_library", lambda: stub)
    monkeypatch.setattr(_compat.cuda, "current_blas_handle", lambda: 1)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(_compat.cuda, "current_stream", lambda device: STREAM)
    cublas._calls.cache_clear()
    yield stub
    cublas._calls.cache_clear()


@pytest.mark.parametrize("torch_binds_a_workspace", [False, True])
@pytest.mark.parametrize(("a_transposed", "b_transposed"), [(False, False), (False, True), (True, False)])
def test_gemms(a_transposed, b_transposed, torch_binds_a_workspace, stub_cublas, monkeypatch):
    monkeypatch.setattr(_compat.cuda, "BLAS_HANDLE_HAS_WORKSPACE", torch_binds_a_workspace)
    a, b, out = torch.randn(7, 7), torch.randn(8, 8), torch.randn(3, 6)
    expected = out.clone()
    expected[:, :4] += (a.T if a_transposed else a)[:3, :5] @ (b.T if b_transposed else b)[:5, :4]
    multiply = cublas.prepare_gemm(torch.float32, torch.float32, True, -1)
    multiply(cublas.take_handle(), a, a_transposed, 7, b, b_transposed, 8, out, 6, 3, 4, 5, True)
    torch.testing.assert_close(out, expected)
    assert [call.workspace is None for call in stub_cublas.calls] == [torch_binds_a_workspace]
    assert stub_cublas.workspace is None  # the handle must not keep memory that has been freed


@pytest.mark.parametrize(("precision", "in_pieces"), [("fp32", False), ("fp32", True), ("tf32", False)])
def test_a_linear_map_s_gemms_at_each_length_in_a_gpu_s_pass(precision, in_pieces, stub_cublas, monkeypatch):
    """The last length is padded, and in TF32 transposed. In pieces, it has four at once and a rest."""
    monkeypatch.setattr(cublas, "prefers_transposed", lambda device: True)
    for threshold, value in ("WORK", 1), ("ROWS", 100), ("USES", 1):
        monkeypatch.setattr(gemm, f"MIN_PADDED_{threshold}", value)
    monkeypatch.setattr(gemm, "MIN_TRANSPOSED_WORK", 1000)
    monkeypatch.setattr(gemm, "MIN_TRANSPOSED_ROWS", 100)
    monkeypatch.setattr(gemm, "MIN_TRANSPOSED_USES", 1)
    allocator = _compat.cuda.allocator
    for module, name in (_compat.cuda, "allocator"), (cublas_lt, "_allocator"):
        monkeypatch.setattr(module, name, lambda device, may_skip_dispatcher: allocator(-1, may_skip_dispatcher))
    builder = prepared.PassBuilder([True] * 3, 0, False)
    (x, weight, d), M = builder.inputs, builder.rows(2)
    linear = gemm.Linear(builder, 5, 3, 8, torch.float32, precision)
    results = [builder.empty((builder.T, 2, width), torch.float32) for width in (8, 3)]
    results.append(builder.empty((5, 3), torch.float32))
    linear.forward(builder, x, weight, results[0], M)
    linear.input_gradient(builder, d, weight, results[1], M, add=False)
    linear.weight_gradient(builder, d, x, results[2], M, in_pieces)
    results.append(builder.empty((5, 3), torch.float32))  # as for a second direction, which shares the copies of x
    linear.weight_gradient(builder, d, x, results[3], M, in_pieces)
    gemms = builder.finish(results)
    for T in 4, 270:
        x, weight, d = (torch.randint(-3, 4, shape).float() for shape in ((T, 2, 3), (5, 3), (T, 2, 5)))
        stub_cublas.math_mode = None  # as torch leaves it
        y, dx, d_weight, again = gemms([x, weight, padding.zero_padded(d, 8)], T)
        expected = x @ weight.T, d @ weight, d.flatten(0, 1).T @ x.flatten(0, 1)
        torch.testing.assert_close((y[..., :5], dx, d_weight), expected, rtol=0, atol=0)
        assert torch.equal(again, d_weight)
    assert [call.math_mode for call in stub_cublas.calls] == [cublas._REDUCE_IN_FP32] * (8 + 8 * in_pieces)
    assert stub_cublas.transposed == [(8, 4), (540, 4)] * (precision == "tf32")


def multiply_into_ones(a, b, a_transposed=False, b_transposed=False, add=True):
    left, right = a.T.contiguous() if a_transposed else a, b.T.contiguous() if b_transposed else b
    factors = left, a_transposed, left.stride(0), right, b_transposed, right.stride(0)
    (M, K), N, out = a.shape, b.shape[1], a.new_ones(len(a), b.shape[1])
    cublas.prepare_gemm(a.dtype, a.dtype, False, -1)(cublas.take_handle(), *factors, out, N, M, N, K, add)
    return out


@pytest.mark.parametrize("add", [False, True])
@pytest.mark.parametrize(("a_transposed", "b_transposed"), [(False, False), (False, True), (True, False)])
def test_no_term_of_a_long_sum_gets_lost(a_transposed, b_transposed, add, stub_cublas):
    for K in range(60, 300):
        a, b = (torch.randint(1, 4, shape).float() for shape in ((3, K), (K, 4)))
        out = multiply_into_ones(a, b, a_transposed, b_transposed, add)
        assert torch.equal(out, a @ b + add), K


@pytest.fixture
def stub_cublas_lt(stub_cublas, monkeypatch):
    """The real library's cached objects mean nothing to the stub, nor the stub's to the library."""
    stub, cached = StubCublasLt(), [value for value in vars(cublas_lt).values() if hasattr(value, "cache_clear")]
    for function in cached:
        function.cache_clear()
    monkeypatch.setattr(cublas_lt, "_library", lambda: stub)
    yield stub
    for function in cached:
        function.cache_clear()


@pytest.mark.parametrize(("a_transposed", "b_transposed"), [(False, False), (False, True), (True, False)])
def test_similar_lengths_share_a_choice_of_kernel(a_transposed, b_transposed, stub_cublas_lt):
    for rows in range(97, 113):
        M, K = (8, rows) if a_transposed else (rows, 8)
        a, b = (torch.randint(-2, 3, shape).half() for shape in ((M, K), (K, 16)))
        assert torch.equal(multiply_into_ones(a, b, a_transposed, b_transposed), (a.float() @ b.float() + 1).half())
    assert stub_cublas_lt.chosen == [(8, 16, rows) if a_transposed else (rows, 16, 8) for rows in (104, 112)]
    assert stub_cublas_lt.kernels_run == [1] * 8 + [2] * 8


@pytest.mark.parametrize("cause", ["kernel", "alignment", "work"])
def test_where_no_shared_kernel_serves_cublas_chooses_for_itself(cause, stub_cublas, stub_cublas_lt, monkeypatch):
    stub_cublas_lt.check_status = 15 if cause == "kernel" else 0
    monkeypatch.setattr(cublas_lt, "MAX_WORK", 512 + (cause != "work"))
    monkeypatch.setattr(stub_cublas, "cublasGemmEx", mock.Mock(return_value=0))
    a = torch.ones(65).half()[int(cause == "alignment") :][:64].view(8, 8)
    multiply_into_ones(a, a)
    assert stub_cublas.cublasGemmEx.call_count == 1 and not stub_cublas_lt.kernels_run


def test_a_thread_takes_a_handle_once_for_cublas_lt_and_anew_for_cublas(stub_cublas, stub_cublas_lt, monkeypatch):
    monkeypatch.setattr(_compat.cuda, "current_blas_handle", mock.Mock(side_effect=[1, 2, 3]))
    monkeypatch.setattr(stub_cublas, "cublasGemmEx", mock.Mock(return_value=0))
    multiply = cublas.prepare_gemm(torch.float16, torch.float16, False, -1)

    def gemms():
        for offset in 0, 0, 1:  # the last is not aligned
            a = torch.ones(65).half()[offset:]
            multiply(cublas.lasting_handle(-1), a, False, 8, a, False, 8, torch.empty(64).half(), 8, 8, 8, 8, False)
        return cublas.lasting_handle(-1)

    for function, handle in (gemms, 1), (lambda: cublas.lasting_handle(-1), 3):
        with ThreadPoolExecutor(1) as thread:
            assert thread.submit(function).result() == handle
    assert len(stub_cublas_lt.kernels_run) == 2 and stub_cublas.cublasGemmEx.call_args.args[0].value == 2


def test_any_other_failure_of_cublas_lt_is_an_error(stub_cublas_lt):
    stub_cublas_lt.check_status, a = 14, torch.ones(8, 8).half()
    with pytest.raises(RuntimeError, match="status 14 to find a kernel"):
        multiply_into_ones(a, a)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("N", "K"), [(1344, 448), (512, 128), (64, 64)])
def test_cublas_itself_sums_every_row_of_a_weight_s_gradient(N, K, dtype):
    """Sums of ones are exact in fp32. A single call of cuBLAS 13.1 gets some of these wrong on an H100."""
    d, rows = (torch.ones(150_000, width, device="cuda", dtype=dtype) for width in (N, K))
    out, multiply = torch.empty(N, K, device="cuda"), cublas.prepare_gemm(dtype, torch.float32, True, 0)
    for M in 149765, *range(65, len(d), 7 * 64):
        multiply(cublas.take_handle(), d, True, N, rows, False, K, out, K, N, K, M, False)
        assert (out == M).all(), M


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("N", "K"), [(2048, 512), (512, 128), (1950, 650), (8, 1)])
def test_a_kernel_for_a_rounded_number_of_rows_is_exact_at_each_true_one(N, K, dtype):
    """All sums are whole numbers below 256, which are exact in bf16 too."""
    d, x, weight = (torch.randint(-1, 2, size, device="cuda").to(dtype) for size in ((9000, N), (9000, K), (N, K)))
    x *= torch.rand_like(x) < 0.15
    multiply, handle = cublas.prepare_gemm(dtype, dtype, False, 0), cublas.take_handle()
    cublas._calls.cache_clear()
    cublas_lt._kernel.cache_clear()
    for M in *range(1, 40), *range(40, len(x), 61):
        y, dx, d_weight = (torch.full_like(like, torch.nan) for like in (d[: M + 1], x[: M + 1], weight))
        multiply(handle, x, False, K, weight, True, K, y, N, M, N, K, False)
        multiply(handle, d, False, N, weight, False, K, dx, K, M, K, N, False)
        multiply(handle, d, True, N, x, False, K, d_weight, K, N, K, M, False)
        factors = (x[:M], weight.T), (d[:M], weight), (d[:M].T, x[:M])
        for result, (a, b) in zip((y[:M], dx[:M], d_weight), factors, strict=True):
            assert torch.equal(result, (a.double() @ b.double()).to(dtype)), M
        assert y[M].isnan().all() and dx[M].isnan().all()
        handle = cublas.take_handle()
    assert cublas_lt._kernel.cache_info().hits > 200


def test_a_gemm_past_32_bit_sizes_is_refused(stub_cublas):
    one, multiply = torch.ones(1, 1), cublas.prepare_gemm(torch.float32, torch.float32, False, -1)
    with pytest.raises(ValueError, match=r"below 2\*\*31.*T \* B"):
        multiply(cublas.take_handle(), one, False, 1, one, False, 1, one, 1, 2**31, 1, 1, False)
    assert not stub_cublas.calls


@pytest.mark.gpu
def test_a_new_thread_and_a_new_stream_get_the_same_results_in_16_bits():
    module = build("lstm", 64, 128, "cuda", "fp16").requires_grad_(False)
    x, _ = inputs_for(module, small_gemm.MAX_ROWS // 4, 8)
    expected, stream = module(x)[0].cpu(), torch.cuda.Stream()
    with ThreadPoolExecutor(1) as thread:
        assert torch.equal(thread.submit(module, x).result()[0].cpu(), expected)
    with torch.cuda.stream(stream):
        assert torch.equal(module(x)[0].cpu(), expected)


@pytest.mark.gpu
@pytest.mark.parametrize(("T", "N", "K"), [(3, 5, 3), (700, 33, 129), (1001, 1, 1), (300, 1536, 512), (90, 2048, 1024)])
def test_a_sum_in_pieces_has_every_row_once(T, N, K):
    d, rows = (torch.randint(-3, 4, (T, 37, width), device="cuda").float() for width in (N, K))
    exact = d.flatten(0, 1).double().T @ rows.flatten(0, 1).double()
    assert torch.equal(gemm.weight_gradient(d, rows, torch.float32, "fp32").double(), exact)


@pytest.mark.gpu
def test_tf32_gradients_from_transposed_factors_are_as_accurate_as_the_loop_s():
    module = build("lstm", 516, 520, "cuda", "tf32")
    assert_as_accurate_as_torch(module, "tf32", *inputs_for(module, 66, 64))


@pytest.mark.gpu
def test_gemms_with_a_workspace_of_ours_are_right_and_can_be_captured(monkeypatch):
    monkeypatch.setattr(_compat.cuda, "BLAS_HANDLE_HAS_WORKSPACE", False)
    module = build("lstm", 64, 128, "cuda")
    x, states = inputs_for(module, 100, 64)
    assert_right(module, x, states)
    with torch.no_grad():
        expected, graph = module(x)[0], torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y = module(x)[0]
    graph.replay()
    torch.testing.assert_close(y, expected)
