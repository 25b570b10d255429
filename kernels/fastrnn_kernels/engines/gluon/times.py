"""The estimated time of a step in the Gluon engines, in microseconds on an H100 or an H200.

A pair such as 0.7 + 0.6 is forward + backward, for an LSTM in fp16.
"""

from ...spec import ProductSpec, Spec

REGISTER_WEIGHTS = 65536  # this many 16-bit weights fill half of a multiprocessor's registers


def without_exchange(S: Spec, backward: bool) -> float:
    """At H 128, one batch row took 0.45 + 0.6, four 0.6 + 0.9, and eight 0.8 + 1.1. An Elman cell of H 72 took 0.3.

    Two programs on one multiprocessor took about 1.2 times as long as one with four warps, and 1.6 with eight.
    """
    shape, time = S.shape, 0.0
    for P in S.products:
        weights = P.config.pieces * P.config.factor_bits / 16 * P.slices.weight_rows * shape.BH / REGISTER_WEIGHTS
        time += 0.07 + 0.3 * weights + 0.2 * _units_per_thread(P) + 0.01 * shape.BB + 0.1 * P.config.scales
    if shape.gathers:
        return time + shape.gathers * (0.5 if shape.programs == 1 else 1.3)
    sharing = 0.8 + 0.1 * shape.warps if S.config.programs_per_multiprocessor > 1 else 1.0
    return time * sharing * (1.0 if backward else 0.8)


def through_l2(S: Spec, backward: bool) -> float:
    """A fit to launches from H 128 to 2048, which is a tenth off on average.

    Some of them on an H200, by weight rows x batch rows:

    | H    | 128 x 4   | 128 x 8   | 128 x 16  | 256 x 8   | backward, in teams |
    | 256  | 1.0 + 1.1 | 1.0 + 1.2 | 1.5 + 1.6 | 1.4 + 1.3 | 1.3 and 1.9        |
    | 512  | 1.2 + 1.5 | 1.4 + 1.7 | 2.0 + 2.6 | 2.1 + 2.2 | 1.6 and 2.5        |
    | 768  | 1.8 + 2.0 | 1.9 + 2.2 | 2.5 + 3.5 |           | 2.0 and 3.1        |
    """
    time = sum((_reduce_scatter if backward else _all_gather)(P) for P in S.products)
    return time * (0.92 if S.engine.is_for_hopper else 1.0) + 1.3 * int(S.shape.gathers)


def in_cluster(S: Spec, backward: bool) -> float:
    """A fit to an H200 from H 128 to 1024, which is 7% off. At H 256, one row takes 0.7 + 0.6, and eight 0.9 + 0.9."""
    shape, scales, time = S.shape, S.config.scales, 0.0
    matmuls = max(1, shape.BB // 8)  # for each weight
    for P in S.products:
        size, units = P.slices.weight_rows / REGISTER_WEIGHTS, shape.BB * P.slices.weight_rows / 1024
        weights, shared = size * P.slices.K_padded * matmuls, size * (P.slices.K_padded - P.slices.in_registers)
        mail = P.slices.mailbox.mail_bytes / 4096
        if backward:
            time += 0.48 + 0.29 * weights + 0.36 * shared + 0.08 * mail + 0.28 * (matmuls - 1)
            time += 0.055 * units + scales * (0.03 + 0.08 * units)
        else:
            reads = P.slices.K_padded * shape.warps * matmuls / 2048  # every warp reads the whole operand
            time += 0.44 + 0.22 * weights + 0.3 * shared + 0.13 * mail + 0.1 * reads + 0.17 * (matmuls - 1)
            time += 0.1 * units + scales * (0.12 + 0.12 * units)
    return time


def _all_gather(P: ProductSpec) -> float:
    K, (weights, shared) = P.product.K, _weights(P)
    latency = {64: 0.6, 128: 0.52, 256: 0.3}.get(P.slices.weight_rows, 0.49) if P.engine.is_for_hopper else 0.49
    exchanging = 0.33 * P.shape.BB * K / 4096 + K / 1280 * P.config.scales * max(1, P.shape.BB / 10 - 0.6)
    multiplying = 0.26 if P.slices.weight_rows == 256 and P.engine.is_for_hopper else 0.38  # for each weight
    if P.slices.is_split:  # with eight warps, that gained nothing at K 768, and 0.5 at 1024
        reads = P.shape.warps * K / 8192  # of the operand, if each warp read it all
        exchanging += 0.05 - 0.5 * reads * (reads > 0.875)
    return float(latency + multiplying * weights + 0.48 * shared + exchanging + 0.32 * _units_per_thread(P))


def _reduce_scatter(P: ProductSpec) -> float:
    shape, (weights, shared) = P.shape, _weights(P)
    exchanging = (
        0.62 * shape.BB * P.product.K / 4096 * P.slices.senders / shape.tiles + P.slices.senders / 70
    ) / shape.team
    if shape.team > 1:
        exchanging += 0.3 + 0.5 * P.slices.mailbox.mail_bytes / 4096 * (0.5 if P.config.scales else 1)
    time = 0.58 + 0.41 * weights + 0.31 * shared + exchanging + 0.23 * P.config.scales + 0.25 * (shape.BB == 16)
    return float(time + (_units_per_thread(P) - 1) * (0.47 if P.config.uses_wgmma else 0.15))


def _weights(P: ProductSpec) -> tuple[float, float]:
    """All of a program's weights, and those in shared memory, as multiples of REGISTER_WEIGHTS."""
    K = P.slices.K_padded if P.engine.is_for_hopper else P.product.K
    size = P.config.pieces * P.slices.weight_rows
    return size * K / REGISTER_WEIGHTS, size * max(0, K - P.slices.in_registers) / REGISTER_WEIGHTS


def _units_per_thread(P: ProductSpec) -> float:
    """A unit with one gate counts as a quarter."""
    return max(1.0, P.shape.BB * float(P.slices.weight_rows) / (4 * 32 * P.shape.warps * P.shape.team))
