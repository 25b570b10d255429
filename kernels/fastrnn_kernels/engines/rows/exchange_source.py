"""Writes the part of a kernel that concerns its large products: the row programs' sends and receives, and the branches
for the product programs, which follow the row programs in the grid.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence

from ...compiler.frontend.aten.graph import Value
from ...compiler.frontend.axes.lower import contiguous_strides
from ...compiler.ir import Axes, Node
from ...sizes import next_power_of_2
from .large_products import LargeProducts, Room
from .source import Source
from .weight_tiles import PIECES

MAIL = "mail"  # the kernel's argument that has the mailboxes


class ExchangeSource:
    def __init__(self, source: Source, nodes: Sequence[Node], room: Room) -> None:
        self.source = source
        self.large = large = LargeProducts(nodes, source.memory.passes.lowered.products, room.matrices)
        tiles = large.tiles(room)
        assert tiles is not None, "the tiling has left room for them"
        self.tiles, self.places, self.mailbox = tiles, dict[Node, int](), 0
        for matrix, products in large.by_matrix.items():
            for node in products:
                self.places[node] = self.mailbox
                self.mailbox += tiles[matrix].words
        self.programs = sum(own.programs for own in tiles.values())
        self.mail_words = large.rows * self.mailbox

    @property
    def narrow(self) -> tuple[str, ...]:
        """Wide loads would give a row another layout than the exchange's, which takes shared memory to change."""
        matrices = {self.source.memory.names[matrix] for matrix in self.tiles}
        return tuple(name for name in self.source.tensors if name not in matrices)

    def interleave(self, nodes: Sequence[Node]) -> Iterator[Node]:
        """Computes the nodes around the sends. It yields each when there is time to store it."""
        known: list[Node] = []
        for group, sent in self.large.phases(nodes):
            for node in group:
                if node in self.large.products:
                    self._receive(node)
                elif node.op != "constant":
                    self.source.value(node)
            known += group
            if sent:
                self._send(sent)
            else:
                yield from known
                known = []

    def _send(self, node: Node) -> None:
        source, product = self.source, self.large.products[node]
        axes, tiles = (
            product.rows + (product.summed if node.op == "matmul" else product.columns),
            self.tiles[product.matrix],
        )
        operand, mask = source.tile(node.args[0], axes), " & ".join(source.inside(axes)) or "True"
        pointers = self._pointers(self.places[node], product.rows, axes)
        source.add(f"exchange.post({pointers}, {operand}, {mask}, n + 1)")
        if padding := tiles.operand_words - tiles.weight.K:
            rows = self._pointers(self.places[node] + tiles.weight.K, product.rows, product.rows)
            source.add(f"exchange.post_zeros({rows}, {padding}, {next_power_of_2(padding)}, n + 1)")

    def _receive(self, node: Node) -> None:
        source, product = self.source, self.large.products[node]
        tiles = self.tiles[product.matrix]
        pointers = self._pointers(self.places[node] + tiles.operand_words, product.rows, source.types[node].axes)
        expression = f"exchange.receive({pointers}, n + 1, {tiles.splits}, {tiles.result_words})"
        source.names[node] = source.assign("received", expression)

    def around(self, row_program: Sequence[str]) -> list[str]:
        """The kernel's body, from that of a row program. Matrices with tiles of one kind share a branch."""
        first, kinds = self.source.tiling.programs, defaultdict(list)
        lines = [f"if tl.program_id(0) < {first}:", *row_program]
        for matrix, tiles in self.tiles.items():
            kinds[tiles.BK, tiles.BN, tiles.weight.precision].append(matrix)
        for matrices in kinds.values():
            *firsts, first = itertools.accumulate((self.tiles[x].programs for x in matrices), initial=first)
            lines += [f"elif tl.program_id(0) < {first}:", *self._product_programs(matrices, firsts)]
        return [f"    {line}" for line in lines]

    def _product_programs(self, matrices: Sequence[Value], firsts: Sequence[int]) -> list[str]:
        lines, (weight, BK, BN) = [], self.tiles[matrices[0]]
        for matrix, first in zip(matrices, firsts, strict=True):
            name, (K, N, _, products) = self.source.memory.names[matrix], self.tiles[matrix].weight
            self.source.tensors[name] = None
            lines.append(f"({first}, {name}, {K}, {N}, {products}, {self.places[self.large.by_matrix[matrix][0]]}),")
        is_transposed = self.large.order[0].op == "matmul_grad"
        constants = self.large.rows, self.mailbox, BK, BN, PIECES[weight.precision], is_transposed
        arguments = ["(", *(f"    {line}" for line in lines), "),", f"{MAIL}, count, {', '.join(map(str, constants))},"]
        return ["    product_programs.run(", *(f"        {line}" for line in arguments), "    )"]

    def _pointers(self, place: int, rows: Axes, axes: Axes) -> str:
        """The padding of an axis points to its last element, which belongs to the same program."""
        source, terms = self.source, [MAIL, str(place)]
        source.tensors[MAIL] = None
        strides = [self.mailbox * stride for stride in contiguous_strides(rows)]
        for n, stride in enumerate([*strides, *contiguous_strides(axes[len(rows) :])]):
            index = source.index(axes, n)
            index = f"tl.minimum({index}, {axes[n].size - 1})" if source.inside(axes, [n]) else index
            terms.append(f"{index} * {stride}".removesuffix(" * 1"))
        return " + ".join(terms)
