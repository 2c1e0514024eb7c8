"""Selections: which positions of a stream are wanted, and in what order.

`take`, `skip`, `shard` and a full `shuffle` hand one down to their input. Steps that turn each element into one
pass it on, so that nothing is read or computed for a position that nobody wants.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from torch_poc.core.block import EMPTY, Block, Indices
from torch_poc.core.cursor import BLOCK_ELEMENTS, Cursor, Relay, State

ENDLESS = 1 << 62


@dataclass(frozen=True)
class Selection:
    """Position i, for i below `size`, is position `lookup(start + i * step)` of the stream.

    Only a stream that can be indexed gets a selection with a `lookup`.
    """

    start: int = 0
    step: int = 1
    size: int = ENDLESS
    lookup: Callable[[Indices], Indices] | None = None

    def count(self, length: int) -> int:
        """How many positions it selects from a stream of this length."""
        if self.lookup is not None:
            return self.size
        return min(self.size, max(0, -((self.start - length) // self.step)))

    def indices(self, first: int, n: int) -> Indices:
        begin = self.start + first * self.step
        positions = np.arange(begin, begin + n * self.step, self.step, dtype=np.int64)
        return positions if self.lookup is None else self.lookup(positions)

    def through(self, lookup: Callable[[Indices], Indices], length: int) -> "Selection":
        """This selection from a stream of `length` elements, whose position i is its input's `lookup(i)`."""
        own = self.lookup
        both = lookup if own is None else lambda positions: lookup(own(positions))
        return Selection(self.start, self.step, self.count(length), both)

    def within(self, inner: "Selection") -> "Selection":
        """This selection from what `inner`, which has no lookup, selects."""
        if self.lookup is not None:
            return self.through(lambda positions: inner.start + positions * inner.step, inner.size)
        size = self.size if inner.size == ENDLESS else self.count(inner.size)
        return Selection(inner.start + self.start * inner.step, self.step * inner.step, size)


ALL = Selection()


class Picker(Relay):
    """Serves a selection from a stream that can only be walked."""

    def __init__(self, input: Cursor, selection: Selection, passed: int, by_skipping: bool) -> None:
        self.input, self.selection, self.by_skipping = input, selection, by_skipping
        self.passed = passed
        """How many elements of the input lie behind."""

    def _advance(self, n: int) -> tuple[int, int]:
        """Skip to the next wanted element. Returns how many of the next `n` exist at most, and what they span."""
        start, step = self.selection.start, self.selection.step
        done = self.selection.count(self.passed)
        n = min(n, self.selection.size - done)
        if n and (gap := start + done * step - self.passed):
            self.passed += self.input.skip(gap)
        if not n or self.passed != start + done * step:
            return 0, 0
        return n, (n - 1) * step + 1

    def read(self, n: int) -> Block:
        step = self.selection.step
        n, span = self._advance(1 if self.by_skipping and step > 1 else min(n, BLOCK_ELEMENTS // step + 1))
        block = self.input.read(span) if n else EMPTY
        self.passed += len(block)
        return block if step == 1 or len(block) < 2 else block[np.arange(0, len(block), step)]

    def skip(self, n: int) -> int:
        n, span = self._advance(n)
        skipped = self.input.skip(span) if n else 0
        self.passed += skipped
        return -(-skipped // self.selection.step)

    def state(self) -> State:
        return self.input.state(), self.passed
