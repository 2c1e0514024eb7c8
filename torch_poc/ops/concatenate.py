"""concatenate: one stream after another."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from torch_poc.core import spec
from torch_poc.core.block import EMPTY, Block, Indices, mingle
from torch_poc.core.context import Context
from torch_poc.core.cursor import Cursor, Relay, State, read_fully
from torch_poc.core.node import INFINITE, UNKNOWN, Node
from torch_poc.core.selection import Selection
from torch_poc.ops.branches import branch
from torch_poc.ops.indexed import IndexedCursor


def total(lengths: list[int]) -> int:
    """The cardinality of all the elements of several streams."""
    return INFINITE if INFINITE in lengths else UNKNOWN if UNKNOWN in lengths else sum(lengths)


@dataclass(frozen=True, eq=False, repr=False)
class Concatenate(Node):
    name = "concatenate"
    moves_only = keeps_elements = True
    datasets: tuple[Node, ...]

    @property
    def indexable(self) -> bool:
        return all(node.indexable for node in self.datasets)

    def cardinality(self) -> int:
        return total([node.cardinality() for node in self.datasets])

    def spec(self) -> Any:
        return spec.merged(self.name, [node.spec() for node in self.datasets])

    def open(self, ctx: Context, state: State) -> Cursor:
        return _ConcatenateCursor(self.datasets, ctx, *(state or (0, None)))

    def select(self, ctx: Context, state: State, selection: Selection) -> Cursor:
        if selection.lookup is None:
            return super().select(ctx, state, selection)
        starts = np.cumsum([0, *[node.cardinality() for node in self.datasets]])
        return IndexedCursor(partial(self._gather, ctx, starts), selection, selection.size, state or 0)

    def _gather(self, ctx: Context, starts: Indices, positions: Indices) -> Block:
        which, parts = np.searchsorted(starts, positions, "right") - 1, []
        for i in np.unique(which).tolist():
            own = positions[which == i] - starts[i]
            cursor = branch(ctx, i).open(self.datasets[i], None, Selection(size=len(own), lookup=own.__getitem__))
            try:
                parts.append(read_fully(cursor, len(own)))
            finally:
                cursor.close()
        return mingle(parts, which)


class _ConcatenateCursor(Relay):
    def __init__(self, nodes: tuple[Node, ...], ctx: Context, number: int, state: State) -> None:
        self.nodes, self.ctx, self.number = nodes, ctx, number
        self.input = branch(ctx, number).open(nodes[number], state)

    def _advance(self) -> bool:
        if self.number + 1 == len(self.nodes):
            return False
        self.input.close()
        self.number += 1
        self.input = branch(self.ctx, self.number).open(self.nodes[self.number])
        return True

    def read(self, n: int) -> Block:
        while not (block := self.input.read(n)):
            if not self._advance():
                return EMPTY
        return block

    def skip(self, n: int) -> int:
        skipped = self.input.skip(n)
        while skipped < n and self._advance():
            skipped += self.input.skip(n - skipped)
        return skipped

    def state(self) -> State:
        return self.number, self.input.state()
