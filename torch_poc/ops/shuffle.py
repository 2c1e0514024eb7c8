"""shuffle: a random order, within runs or over everything."""

from collections import deque
from dataclasses import dataclass

from torch_poc.core import seeds
from torch_poc.core.block import EMPTY, Block, join
from torch_poc.core.context import Context
from torch_poc.core.cursor import BLOCK_ELEMENTS, Cursor, Relay, State, ahead
from torch_poc.core.node import INFINITE, Step
from torch_poc.core.selection import ALL, ENDLESS, Selection

MOST_BYTES = 4 << 30
"""The most that `shuffle()` holds of an input that it cannot index."""


@dataclass(frozen=True, eq=False, repr=False)
class Shuffle(Step):
    name = "shuffle"
    moves_only = keeps_elements = True
    buffer_size: int | None = None
    seed: int | None = None
    reshuffle_each_iteration: bool | None = None

    def __post_init__(self) -> None:
        if self.buffer_size is None and self.input.cardinality() == INFINITE:
            raise ValueError("shuffle(): the input is endless. Give a buffer_size, or shuffle before repeat().")

    @property
    def indexable(self) -> bool:
        return self.buffer_size is None and self.input.indexable

    @property
    def gains_by_skipping(self) -> bool:
        return False

    @property
    def draws_seed(self) -> bool:
        return self.seed is None

    @property
    def differs_by_epoch(self) -> bool:
        return self.reshuffle_each_iteration is not False

    def _seed(self, ctx: Context) -> int:
        return ctx.seed_for(self, self.seed, each_pass=self.differs_by_epoch)

    def select(self, ctx: Context, state: State, selection: Selection) -> Cursor:
        if not self.indexable:
            return super().select(ctx, state, selection)
        length = self.cardinality()
        return ctx.open(self.input, state, selection.through(seeds.permutation(self._seed(ctx), length), length))

    def open(self, ctx: Context, state: State) -> Cursor:
        if self.indexable:
            return self.select(ctx, state, ALL)
        inner, start = state or (None, 0)
        return _ShuffleCursor(
            ctx.open(self.input, inner), min(self.buffer_size or ENDLESS, ENDLESS), self._seed(ctx), start
        )


class _ShuffleCursor(Relay):
    """Hands out one permuted span of whole runs while it reads the next, one element in for each that goes out."""

    def __init__(self, input: Cursor, run: int, seed: int, start: int) -> None:
        self.input, self.run, self.seed = input, run, seed
        self.pieces: deque[Block] = deque()
        self.origin: State = None
        """The position at which the span that is going out began."""
        self.taken = self.left = self.offset = 0
        self._begin_span(start)

    def _begin_span(self, start: int) -> None:
        self.next_origin = self.input.state(), start
        self.incoming: list[Block] = []
        self.count = self.nbytes = 0

    def _take_in(self, n: int) -> None:
        while n and (block := self.input.read(min(n, BLOCK_ELEMENTS))):
            self.incoming.append(block)
            self.count += len(block)
            self.nbytes += block.nbytes
            n -= len(block)
            if self.run == ENDLESS and self.nbytes > MOST_BYTES:
                raise MemoryError(
                    f"shuffle(): the input cannot be indexed, and is over the {MOST_BYTES >> 30} GiB that are held "
                    "whole. Give a buffer_size, or shuffle earlier, before filter and interleave."
                )

    def _turn(self, n: int) -> None:
        # Short runs are permuted many at a time, so that a small buffer is no slower than a large one.
        self._take_in(max(self.run, min(n, BLOCK_ELEMENTS) // self.run * self.run, self.count) - self.count)
        span, nbytes, self.origin = join(self.incoming), self.nbytes, self.next_origin
        self.taken, self.left = 0, len(span)
        self._begin_span(self.origin[1] + len(span))
        order = seeds.shuffled_runs(self.seed, self.origin[1], len(span), self.run)
        # In pieces, so that the memory of elements that have gone out is freed.
        size = len(span) // min(max(nbytes >> 22, 1), 64) + 1
        self.pieces.extend(span[order[i : i + size]] for i in range(0, len(span), size))

    def read(self, n: int) -> Block:
        if not self.left:
            self._turn(n)
        if not self.left:
            return EMPTY
        block = self.pieces[0][self.offset : self.offset + n]
        self.offset += len(block)
        if self.offset == len(self.pieces[0]):
            self.pieces.popleft()
            self.offset = 0
        self.taken += len(block)
        self.left -= len(block)
        # Not for every small read: each costs the input as much as a large one.
        if (owed := self.taken - self.count) > (len(self.pieces[0]) // 4 if self.pieces else 0):
            self._take_in(owed)
        return block

    def skip(self, n: int) -> int:
        done = super().skip(min(n, self.left))
        if n - done >= max(self.count, self.run):  # Whole runs need no permuting.
            passed = self.count + self.input.skip((n - done - self.count) // self.run * self.run)
            self._begin_span(self.next_origin[1] + passed)
            done += passed
        return done + super().skip(n - done)

    def state(self) -> State:
        return ahead(self.origin, self.taken) if self.left else self.next_origin
