"""Dataset's methods that order and select elements without looking at them."""

from typing import TYPE_CHECKING, Any

from torch_poc.core.errors import integer
from torch_poc.dataset.base import Base
from torch_poc.ops.repeat import Repeat
from torch_poc.ops.shuffle import Shuffle
from torch_poc.ops.slice import Skip, Take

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
