"""Integer arithmetic on sizes."""

KB = 1 << 10
MB = 1 << 20
MMA_ALIGN = 16  # the shortest matmul of the tensor cores; rows of h are padded with zeros to a multiple of it
GEMM_ALIGN = 8  # cuBLAS has its fast kernels only for an N and a K that are multiples of this
MIN_BLOCK_BYTES = 16 * MB


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def round_up(n: int, multiple: int) -> int:
    return cdiv(n, multiple) * multiple


def coarse(n: int) -> int:
    """n rounded up to 4 significant bits, so that similar sizes share a choice. It is at most an eighth more."""
    return round_up(n, 1 << max(0, n.bit_length() - 4))


def next_power_of_2(n: int) -> int:
    """The smallest power of two that is at least n."""
    return 1 << (n - 1).bit_length()


def steps_in_block(T: int, step_bytes: int, room: int = 0) -> int:
    """For how many steps the factors of a weight's gradient are kept: a quarter of them, or as many as fit."""
    return min(T, max(cdiv(T, 4), max(MIN_BLOCK_BYTES, room) // step_bytes))


def power_of_2_slices(start: int, end: int, widest: int) -> tuple[int, ...]:
    """Widths that cover a range, so that 768 does not cost 1024. Each is a power of two that divides its start."""
    if start == end:
        return ()
    width = min(1 << (end - start).bit_length() - 1, start & -start or end, widest)
    return width, *power_of_2_slices(start + width, end, widest)


def slice_starts(widths: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(sum(widths[:index]) for index in range(len(widths)))
