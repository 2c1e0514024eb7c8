"""filter: the elements for which a predicate holds."""

import zlib
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from itertools import compress
from time import perf_counter
from typing import Any

import numpy as np

from torch_poc.core.block import EMPTY, Block, Indices, Objects, join
from torch_poc.core.context import Context
from torch_poc.core.cursor import Buffer, Cursor, Overflow, Pacer, Relay, State
from torch_poc.core.errors import CheckpointError
from torch_poc.core.node import NEUTRAL, UNKNOWN, Node, Step
from torch_poc.ops.elementwise import MOST_CALLS, Elementwise, collect, describe, over_good
from torch_poc.runtime import generators

_MOST_WITNESSES = 64


@dataclass(frozen=True, eq=False, repr=False)
class Filter(Step):
    name = "filter"
    predicate: Callable[[Any], Any]
    _judged: bool = field(default=False, metadata=NEUTRAL)
    """Whether its input has called the predicate already; see `Judge`."""

    def cardinality(self) -> int:
        return 0 if self.input.cardinality() == 0 else UNKNOWN

    def split(self) -> tuple[Node, Callable[[Node], Node]]:
        """The calls to the predicate as a step that a pool can run, and a function that adds the rest."""
        return Judge(self.input, self.predicate), lambda judged: replace(self, input=judged, _judged=True)

    def open(self, ctx: Context, state: State) -> Cursor:
        inner, seen, checksum = state or (None, 0, 0)
        cursor = _FilterCursor(self, ctx, ctx._replace(decides=True).open(self.input, inner), seen, checksum)
        buffer = Overflow(cursor)
        cursor.catch_up(buffer)
        return buffer


@dataclass(frozen=True, eq=False, repr=False)
class Judge(Elementwise):
    """Turns an element into a tuple of it, or into an empty tuple if the predicate rejects it."""

    name = "filter"
    neutral = True
    predicate: Callable[[Any], Any]

    def calls(self, items: list[Any], positions: Indices, seed: int) -> Iterator[Any]:
        return map(lambda item: (item,) if self.predicate(item) else (), items)  # noqa: C417


class _FilterCursor(Relay):
    """Keeps a checksum of its choices.

    A restore reads buffered elements again. If the predicate then chose differently, elements would be lost or
    repeated in silence; so the checkpoint holds the checksum at the furthest point reached, as a witness.
    """

    def __init__(self, step: Filter, ctx: Context, input: Cursor, seen: int, checksum: int) -> None:
        self.step, self.ctx, self.input, self.seen, self.checksum = step, ctx, input, seen, checksum
        self.place = ctx.place(step)
        self.pacer = Pacer()

    def catch_up(self, buffer: Buffer) -> None:
        """Go as far as the saved pass went, leave the elements in `buffer`, and refuse if it chose otherwise."""
        seen, checksum = self.ctx.run.witnesses.get(self.place, (0, 0))
        if seen <= self.seen:
            return
        mark, blocks = self.state(), []
        while self.seen < seen and (kept := self._sift(seen - self.seen)) is not None:
            blocks.append(kept)
        if (self.seen, self.checksum) != (seen, checksum):
            self.close()
            raise CheckpointError(
                f"{self.step.label()}: it now keeps other elements than before the checkpoint, so resuming would "
                "lose or repeat data. The predicate, and each function before it, must depend on its argument "
                "alone; use random_map to be random."
            )
        buffer.hold(mark, join(blocks))

    def read(self, n: int) -> Block:
        while (kept := self._sift(n)) is not None:
            witnesses = self.ctx.run.witnesses
            witnesses[self.place] = self.seen, self.checksum
            if len(witnesses) > _MOST_WITNESSES:
                witnesses.pop(next(iter(witnesses.copy())), None)
            if kept:
                return kept
        return EMPTY

    def _sift(self, n: int) -> Objects | None:
        block = self.input.read(min(n, self.pacer.size, MOST_CALLS))
        if not block:
            return None
        start = perf_counter()
        loaded = block.load()
        verdicts = loaded if self.step._judged else self._judge(block, loaded)
        # Failures stay, so that they reach the consumer.
        keep = bytes(map(bool, verdicts.results()))
        self.seen += len(keep)
        self.checksum = zlib.crc32(keep, self.checksum)
        self.pacer.note(len(loaded), perf_counter() - start, loaded.nbytes)
        if not self.step._judged and not verdicts.failures:
            return Objects(list(compress(loaded.items, keep)))
        items = [item and item[0] for item in loaded.items] if self.step._judged else loaded.items
        return Objects(items, verdicts.failures)[np.flatnonzero(np.frombuffer(keep, np.uint8))]

    def _judge(self, block: Block, loaded: Objects) -> Objects:
        step, predicate = self.step, self.step.predicate

        def apply(items: list[Any], places: Any) -> Objects:
            def where(i: int) -> str:
                place = i if isinstance(places, slice) else int(places[i])
                return describe(step, block, place, self.seen + place)

            return collect(map(bool, map(predicate, items)), len(items), where)

        watch = generators.must_check(self.ctx, predicate)
        with generators.forbidden(self.ctx, step, predicate) if watch else nullcontext():
            return over_good(loaded, apply)

    def state(self) -> State:
        return self.input.state(), self.seen, self.checksum
