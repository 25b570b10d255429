"""Hopper's distributed shared memory: the programs of a cluster store into each other's *mailboxes*.

Each product has two mailboxes in each program, and the steps alternate between them. A mailbox starts with an mbarrier,
which counts the bytes that have arrived. A program sends for step n + 2 only after it has received everyone's data for
step n + 1, which they sent after reading step n. So nothing is overwritten before it has been read. A program receives
all that is sent to it before it ends.

Gluon gives no address for its own shared memory. So the mailboxes lie behind that, and only PTX touches them. Offsets
are in bytes, from the end of the mbarrier's own line.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from ..._compat.triton import constexpr_function, gl, gluon_jit
from ...sizes import round_up
from .polling import vector

HEADER_BYTES = 128
_STORE = "st.async.shared::cluster.mbarrier::complete_tx::bytes"


@dataclass(frozen=True)
class Mailbox:
    """The sizes of a product's mailboxes, in bytes."""

    mail_bytes: int  # that arrive at each step
    size: int
    from_end: int  # how far the first lies from the end of the program's shared memory
    data_start: int = HEADER_BYTES


def place_mailboxes(mail_bytes: Iterable[int]) -> Iterator[Mailbox]:
    """The mailboxes of each product. The last `from_end` is the room that they take together."""
    taken = 0
    for count in mail_bytes:
        size = HEADER_BYTES + round_up(count, HEADER_BYTES)
        taken += 2 * size
        yield Mailbox(count, size, taken)


@gluon_jit
def thread_index():
    return gl.inline_asm_elementwise("mov.u32 $0, %tid.x;", "=r", [], gl.int32, True, 1)


@gluon_jit
def open_mailboxes(P: gl.constexpr):
    """No program goes on before the whole cluster can receive."""
    gl.inline_asm_elementwise(_open_ptx(), _constraints(1, 2), [mailbox_of(0, P), mailbox_of(1, P)], gl.int32, False, 1)


@gluon_jit
def mailbox_of(sync_step, P: gl.constexpr):
    PTX: gl.constexpr = "{ .reg .b32 t; mov.u32 t, %dynamic_smem_size; mov.u32 $0, global_smem; add.u32 $0, $0, t; }"
    end = gl.inline_asm_elementwise(PTX, "=r", [], gl.int32, True, 1)
    return end - P.slices.mailbox.from_end + (sync_step & 1) * P.slices.mailbox.size


@gluon_jit
def send(mailbox, receivers, offsets, values, mask, RUN: gl.constexpr, P: gl.constexpr):
    """Stores values into the receivers' mailboxes. A thread stores RUN at once, which must be whole words."""
    WORDS: gl.constexpr = RUN * values.dtype.primitive_bitwidth // 32
    CONSTRAINTS: gl.constexpr = _constraints(RUN, WORDS + 4 * RUN)
    operands = _operands(mailbox, receivers, offsets, values, mask, P)
    gl.inline_asm_elementwise(_send_ptx(RUN, WORDS), CONSTRAINTS, operands, gl.int32, False, RUN)


@gluon_jit
def broadcast(mailbox, copy, COPIES: gl.constexpr, offsets, words, mask, P: gl.constexpr):
    """Stores words into every program's mailbox. COPIES threads hold each word, and divide the receivers among them."""
    operands = _operands(mailbox, copy, offsets, words, mask, P)
    gl.inline_asm_elementwise(_broadcast_ptx(COPIES, P), _constraints(1, 5), operands, gl.int32, False, 1)


@gluon_jit
def await_mail(mailbox, sync_step, P: gl.constexpr):
    """Waits until all of this step's bytes have arrived. It traps after `max_spins` tries."""
    operands = mailbox, gl.to_tensor(sync_step >> 1 & 1), thread_index()
    gl.inline_asm_elementwise(_await_ptx(P), _constraints(1, 3), operands, gl.int32, False, 1)


@gluon_jit
def read(mailbox, START: gl.constexpr, offsets, dtype: gl.constexpr, RUN: gl.constexpr, P: gl.constexpr):
    """A thread loads RUN elements at once, from the offset of the first."""
    WORDS: gl.constexpr = RUN * dtype.primitive_bitwidth // 32
    CONSTRAINTS: gl.constexpr = _constraints(WORDS, RUN)
    PTX: gl.constexpr = _read_ptx(WORDS, P.slices.mailbox.data_start + START)
    return gl.inline_asm_elementwise(PTX, CONSTRAINTS, [mailbox + offsets], dtype.value, False, RUN)


@gluon_jit
def _operands(mailbox, receivers, offsets, values, mask, P: gl.constexpr):
    zero = 0 * offsets
    return zero + mailbox, offsets + P.slices.mailbox.data_start, zero + receivers, (zero + mask).to(gl.int32), values


@constexpr_function
def _constraints(results, operands):
    return ",".join(["=r"] * results + ["r"] * operands)


@constexpr_function
def _open_ptx():
    return """{ .reg .pred p; .reg .b32 t; mov.u32 t, %tid.x; setp.eq.u32 p, t, 0;
        @p mbarrier.init.shared::cta.b64 [$1], 1; @p mbarrier.init.shared::cta.b64 [$2], 1;
        fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed; barrier.cluster.wait; }"""


@constexpr_function
def _send_ptx(run, count):
    """The operands are `run` each of unused results, mailboxes, offsets, receivers and masks, and then the words."""
    kind, words = vector(range(5 * run, 5 * run + count), 32)
    return f"""{{ .reg .pred p; .reg .b32 barrier, target; setp.ne.u32 p, ${4 * run}, 0;
        mapa.shared::cluster.u32 barrier, ${run}, ${3 * run}; add.u32 target, barrier, ${2 * run};
        @p {_STORE}.{kind} [target], {words}, [barrier]; }}"""


@constexpr_function
def _broadcast_ptx(copies, P):
    """The operands are as for `_send_ptx`. These stores take no predicate, so they share their branches."""
    programs = int(P.shape.programs)
    lines = ["{ .reg .pred p; .reg .b32 receiver, barrier, target; setp.eq.u32 p, $4, 0; @p bra DONE;"]
    for first in range(0, programs, copies):
        lines += [f"add.u32 receiver, $3, {first};"]
        if first + copies > programs:
            lines += [f"setp.ge.u32 p, receiver, {programs}; @p bra DONE;"]
        lines += ["mapa.shared::cluster.u32 barrier, $1, receiver; add.u32 target, barrier, $2;"]
        lines += [f"{_STORE}.b32 [target], $5, [barrier];"]
    return "\n".join([*lines, "DONE: }"])


@constexpr_function
def _await_ptx(P):
    return f"""{{ .reg .pred p; .reg .b32 n; setp.eq.u32 p, $3, 0; mov.b32 n, 0;
        @p mbarrier.arrive.expect_tx.shared::cta.b64 _, [$1], {int(P.slices.mailbox.mail_bytes)};
        AGAIN: mbarrier.try_wait.parity.relaxed.cluster.shared::cta.b64 p, [$1], $2; @p bra READY;
        add.u32 n, n, 1; setp.gt.u32 p, n, {int(P.config.max_spins)}; @p trap; bra AGAIN;
        READY: fence.acquire.sync_restrict::shared::cluster.cluster; }}"""


@constexpr_function
def _read_ptx(words, start):
    kind, registers = vector(range(words), 32)
    return f"ld.shared.{kind} {registers}, [${words}+{start}];"
