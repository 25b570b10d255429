"""Plans the products of a pass whose matrices are too large for a row program.

The row program *sends* such a product's operand to the product programs, and later *receives* its result. The products
fall into *rounds*: each is in the first round that has its operand, and those of a round are in flight together.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import torch

from ...compiler import ir
from ...compiler.frontend.aten.graph import Value
from ...compiler.frontend.axes import Product
from ...compiler.ir import Node
from ...sizes import cdiv
from .passes import numel
from .product_programs import BLOCK_ROWS
from .weight_tiles import Tiles, Weight, share_out

MAX_POLLED_WORDS = 16384  # of one result in one row program, which take half of its registers
PRECISIONS = {torch.float16: "fp16", torch.bfloat16: "bf16"}


class Room(NamedTuple):
    """The large matrices, and what the GPU has left for them beside the row programs."""

    matrices: frozenset[Value]
    programs: int
    shared_bytes: int
    precision: str  # of a product in fp32: "fp32" or "tf32"


class LargeProducts:
    """Those among the `nodes` of one pass, which are in topological order."""

    def __init__(self, nodes: Sequence[Node], products: Sequence[Product], matrices: Collection[Value]) -> None:
        self.products = {
            node: product
            for node in nodes
            if node.op in ("matmul", "matmul_grad")
            and (product := products[node.attr]).matrix in matrices
            and not product.is_lookup
        }
        self.rounds: dict[Node, int] = {}  # how many rounds must be over before each node is known
        for node in nodes:
            self.rounds[node] = max((self.rounds.get(arg, 0) for arg in node.args), default=0) + (node in self.products)
        following = defaultdict[Node, int](int)  # the most products in a row that wait for each node
        for node in reversed(nodes):
            for arg in node.args:
                following[arg] = max(following[arg], following[node] + (node in self.products))
        self.order = sorted(self.products, key=lambda node: (self.rounds[node], -following[node]))  # of the sends
        # The product programs take a matrix's products in this order too, or else both sides would wait.
        self.by_matrix = defaultdict[Value, list[Node]](list)
        for node in self.order:
            self.by_matrix[self.products[node].matrix].append(node)
        self.rows = max((numel(product.rows) for product in self.products.values()), default=0)

    def tiles(self, room: Room) -> dict[Value, Tiles] | None:
        """None if the matrices do not fit."""
        weights = []
        for matrix, nodes in self.by_matrix.items():
            N, K = matrix.shape if nodes[0].op == "matmul" else matrix.shape[::-1]
            weights.append(Weight(K, N, PRECISIONS.get(matrix.dtype, room.precision), len(nodes)))
        tiles = share_out(weights, room.programs, room.shared_bytes)
        return None if tiles is None else dict(zip(self.by_matrix, tiles, strict=True))

    def microseconds(self, room: Room, row_time: float, own_rows: int) -> float:
        """Of a step, or infinity if it cannot run. `row_time` is that of a row program's work on its `own_rows`.

        Either a block of rows goes round, or the busiest product program serves all blocks.
        """
        tiles = self.tiles(room)
        if tiles is None or any(own_rows * own.polled_words > MAX_POLLED_WORDS for own in tiles.values()):
            return math.inf
        latencies = defaultdict[int, float](float)
        for node, product in self.products.items():
            latencies[self.rounds[node]] = max(latencies[self.rounds[node]], tiles[product.matrix].latency(own_rows))
        busiest = max((own.weight.products * own.block_time for own in tiles.values()), default=0)
        return max(row_time + sum(latencies.values()), cdiv(self.rows, BLOCK_ROWS) * busiest)

    def phases(self, nodes: Iterable[Node]) -> list[tuple[list[Node], Node | None]]:
        """The nodes in groups, each with the product that is sent after it, if any.

        What an operand needs comes first. All else is computed while the products are in flight.
        """
        urgent: dict[Node, Node] = {}
        for sent in reversed(self.order):
            needed = ir.topological_order(sent.args, self._earlier(self.rounds[sent] - 1))
            urgent |= dict.fromkeys(needed, sent)
        groups = defaultdict[Node | int, list[Node]](list)
        for node in nodes:
            groups[urgent.get(node, self.rounds[node])].append(node)
        phases: list[tuple[list[Node], Node | None]] = []
        for done in range(max(self.rounds.values(), default=0) + 1):
            phases += [(groups[sent], sent) for sent in self.order if self.rounds[sent] == done + 1]
            phases.append((groups[done], None))
        return phases

    def _earlier(self, rounds: int) -> set[Node]:
        return {node for node, own in self.rounds.items() if own < rounds}
