"""The three GEMMs of a linear map: its result and its two gradients. Unaligned sizes are padded where that pays.

All tensors are on the current device. A weight is [N, K], `rows` are [..., K], and their results `d` or `out` are
[..., N]. The last two may be wider than that, and the padding of an operand is zeros. All are contiguous, except that
`d` may be a range of a matrix's columns. Sums are in fp32, and `out` may be fp32 too.
"""

from torch import Tensor
from torch.nn import functional

from ..sizes import GEMM_ALIGN, round_up
from . import cublas

MIN_PADDED_WORK = 1 << 28  # multiplications. Below this, padding costs more (about 5 µs) than the faster GEMM saves
MIN_PADDED_ROWS = 512  # with fewer rows, copying the weight takes about as long as multiplying by it
MIN_PADDED_USES = 384  # likewise for copying the rows, if the weight has fewer rows than this


def linear(rows: Tensor, weight: Tensor, out: Tensor, tf32: bool) -> Tensor:
    """out = rows @ weight.T"""
    (N, K), M = weight.shape, out.numel() // out.shape[-1]
    if _is_worth_padding(M, N, K, out):
        N, K = out.shape[-1], round_up(K, GEMM_ALIGN)
        rows, weight = zero_padded(rows, K), zero_padded(weight, K, N)
    return _gemm(rows, False, weight, True, out, M, N, K, tf32, False)


def input_gradient(d: Tensor, weight: Tensor, out: Tensor, tf32: bool, add: bool = False) -> Tensor:
    """out = d @ weight, or with `add`, out += d @ weight"""
    (N, K), M = weight.shape, d.numel() // d.shape[-1]
    if not _is_worth_padding(M, N, K, d):
        return _gemm(d, False, weight, False, out, M, K, N, tf32, add)
    weight = zero_padded(weight, round_up(K, GEMM_ALIGN), d.shape[-1])
    if not K % GEMM_ALIGN:
        return input_gradient(d, weight, out, tf32, add)
    return _trimmed(input_gradient(d, weight, out.new_empty(M, round_up(K, GEMM_ALIGN)), tf32), out.view(M, K), add)


def weight_gradient(d: Tensor, rows: Tensor, out: Tensor, tf32: bool, add: bool = False) -> Tensor:
    """out = d.T @ rows, or with `add`, out += d.T @ rows"""
    (N, K), M = out.shape, d.numel() // d.shape[-1]
    if not _is_worth_padding(M, N, K, d):
        return _gemm(d, True, rows, False, out, N, K, M, tf32, add)
    wide = out.new_empty(d.shape[-1], round_up(K, GEMM_ALIGN))
    return _trimmed(weight_gradient(d, zero_padded(rows, round_up(K, GEMM_ALIGN)), wide, tf32), out, add)


def _is_worth_padding(M: int, N: int, K: int, results: Tensor) -> bool:
    """Whether zero-padded copies will save more time than they take. The results must already have room.

    On an H100, 12801 x 651 by 651 x 1947 took 331 us in fp16, and 62 once padded. Aligned strides alone gain nothing.
    """
    large = M >= MIN_PADDED_ROWS and M * N * K >= MIN_PADDED_WORK and (N >= MIN_PADDED_USES or not K % GEMM_ALIGN)
    return bool(N % GEMM_ALIGN or K % GEMM_ALIGN) and large and not results.shape[-1] % GEMM_ALIGN


def zero_padded(matrix: Tensor, columns: int, rows: int = 0) -> Tensor:
    """Pads the matrix with zeros, if it has fewer columns or rows than this."""
    more = max(0, columns - matrix.shape[-1]), max(0, rows - matrix.shape[0])
    return functional.pad(matrix, (0, more[0], 0, more[1])) if any(more) else matrix


def diagonal_blocks(dense: Tensor, gates: int, heads: int, K: int) -> Tensor:
    """The view [gates, heads, N, K] of a block-diagonal weight that has its zeros, and K or more columns a head."""
    blocks = dense.view(gates, heads, -1, heads, dense.shape[1] // heads).diagonal(dim1=1, dim2=3)
    return blocks.permute(0, 3, 1, 2)[..., :K]


def _trimmed(wide: Tensor, out: Tensor, add: bool) -> Tensor:
    corner = wide[: out.shape[0], : out.shape[1]]
    return out.add_(corner) if add else out.copy_(corner)


def _gemm(
    a: Tensor, a_transposed: bool, b: Tensor, b_transposed: bool, out: Tensor,
    M: int, N: int, K: int, tf32: bool, add: bool,
) -> Tensor:  # fmt: skip
    if a.is_cuda:
        cublas.gemm(a, a_transposed, b, b_transposed, out, M, N, K, tf32, add)
    else:  # under Triton's interpreter
        a = a.as_strided((M, K), (1, cublas.row_stride(a)) if a_transposed else (cublas.row_stride(a), 1))
        b = b.as_strided((K, N), (1, b.shape[-1]) if b_transposed else (b.shape[-1], 1))
        _trimmed(a.float() @ b.float(), out.as_strided((M, N), (out.shape[-1], 1)), add)
    return out
