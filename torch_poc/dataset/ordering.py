"""Dataset's methods that order and select elements without looking at them."""

import math
import os
import uuid
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any

from torch_poc.core.errors import function, integer
from torch_poc.core.node import INFINITE
from torch_poc.dataset.base import Base
from torch_poc.ops.assert_cardinality import AssertCardinality
from torch_poc.ops.cache import Cache
from torch_poc.ops.repeat import Repeat
from torch_poc.ops.shuffle import Shuffle
from torch_poc.ops.slice import Shard, Skip, Take
from torch_poc.ops.split import split
from torch_poc.ops.take_while import TakeWhile
from torch_poc.ops.zip import Enumerate

if TYPE_CHECKING:
    from torch_poc.dataset import Dataset


class Ordering(Base):
    def shuffle(
        self, buffer_size: int | None = None, seed: int | None = None, reshuffle_each_iteration: bool | None = None
    ) -> "Dataset[Any]":
        """These elements in a random order, a new one every epoch and every pass of a `repeat`.

        Elements mix only within runs of `buffer_size`, so shuffle file names too, and shuffle before decoding
        to keep the buffer cheap. A checkpoint does not hold the buffer: a restore reads at most two runs again.

        Args:
            buffer_size: Most elements held at once. `None` permutes them all: by index where the input has
                indices, and else by holding it whole, up to 4 GiB.
            seed: Selects the orders. Without one, a seed is drawn once from torch's generator.
            reshuffle_each_iteration: False keeps one order.

        Example:
            >>> sorted(tp.range(5).shuffle(seed=0))
            [0, 1, 2, 3, 4]
        """
        size = None if buffer_size is None else integer("shuffle", "buffer_size", buffer_size, 1)
        seed = None if seed is None else integer("shuffle", "seed", seed)
        again = None if reshuffle_each_iteration is None else bool(reshuffle_each_iteration)
        return self._then(Shuffle(self.node, size, seed, again))

    def repeat(self, count: int | None = None) -> "Dataset[Any]":
        """`count` passes, or endless ones for None or -1. An endless repeat of no elements raises."""
        return self._then(Repeat(self.node, None if count in (None, -1) else integer("repeat", "count", count, 0)))

    def take(self, count: int) -> "Dataset[Any]":
        """The first `count` elements; all for -1."""
        return self._then(Take(self.node, integer("take", "count", count, -1)))

    def skip(self, count: int) -> "Dataset[Any]":
        """All but the first `count` elements; none for -1. Refused after a shuffle, where it would leak data."""
        return self._then(Skip(self.node, integer("skip", "count", count, -1)))

    def take_while(self, predicate: Callable[[Any], Any]) -> "Dataset[Any]":
        """The elements before the first for which `predicate(element)` is false."""
        return self._then(TakeWhile(self.node, function("take_while", "predicate", predicate)))

    def shard(self, num_shards: int, index: int) -> "Dataset[Any]":
        """Every `num_shards`-th element, from the `index`-th. No `map` runs for the others.

        It is refused after a shuffle without a seed, whose order would differ from process to process.
        """
        return self._then(
            Shard(self.node, integer("shard", "num_shards", num_shards, 1), integer("shard", "index", index, 0))
        )

    def split(self, fractions: Sequence[float], seed: int = 0) -> "list[Dataset[Any]]":
        """Random parts that together hold each element once, and hold the same ones in every epoch and process.

        Their sizes are exact where the length is known, and else right on average. Each part of an input without
        indices reads all of that input.

        Args:
            fractions: Each part's share. They add up to 1.

        Example:
            >>> [len(part) for part in tp.range(10).split([0.8, 0.2], seed=0)]
            [8, 2]
        """
        fractions, seed = [float(fraction) for fraction in fractions], integer("split", "seed", seed)
        if not (all(fraction >= 0 for fraction in fractions) and math.isclose(sum(fractions), 1, abs_tol=1e-6)):
            raise ValueError(f"split: fractions must not be negative, and must add up to 1, but are {fractions}.")
        sums = [0, *accumulate(fractions)]
        return [self._then(split(self.node, a / sums[-1], b / sums[-1], seed)) for a, b in pairwise(sums)]

    def enumerate(self, start: int = 0) -> "Dataset[Any]":
        """`(index, element)` for each element. One that fails uses up its index."""
        return self._then(Enumerate(self.node, integer("enumerate", "start", start)))

    def cache(self, filename: "str | os.PathLike[str] | None" = None) -> "Dataset[Any]":
        """Keep the first pass that runs from start to end, and serve copies of its elements from then on.

        Everything before it repeats epoch 0, so shuffle and augment afterwards.

        Args:
            filename: Keep it in this file, for other processes and later runs too, and not in memory. The file
                holds pickles, so use only your own. Delete it when the data or a function before it changes.
        """
        return self._then(Cache(self.node, os.path.abspath(filename) if filename else None, uuid.uuid4().hex))

    def assert_cardinality(self, expected_cardinality: int) -> "Dataset[Any]":
        """Declare the length, a count or `tp.INFINITE`. A stream that ends sooner or later raises at that point."""
        expected = integer("assert_cardinality", "expected_cardinality", expected_cardinality, INFINITE)
        return self._then(AssertCardinality(self.node, expected))
