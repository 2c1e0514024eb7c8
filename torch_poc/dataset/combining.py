"""Dataset's methods that combine datasets."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch_poc.core.errors import function, integer
from torch_poc.core.node import AUTOTUNE
from torch_poc.dataset.base import Base
from torch_poc.ops.interleave import AUTO_CYCLE_LENGTH, Interleave

if TYPE_CHECKING:
    from torch_poc.dataset import Dataset


class Combining(Base):
    def interleave(
        self, map_func: Callable[[Any], "Dataset[Any]"], cycle_length: int = AUTOTUNE, block_length: int = 1
    ) -> "Dataset[Any]":
        """Turn each element into a dataset, and take from several of those in turn, in tf.data's order.

        A dataset that ends gives up the rest of its turn, and the next element's takes its slot. An error
        takes no place in a turn. A restore calls `map_func` again for each open slot.

        Args:
            cycle_length: How many datasets are open at once. `AUTOTUNE` is 16 on every machine.
            block_length: How many elements each gives in its turn.

        Example:
            >>> list(tp.range(3).interleave(lambda i: tp.range(10 * i, 10 * i + 3), 2, block_length=2))
            [0, 1, 10, 11, 2, 12, 20, 21, 22]
        """
        cycle_length = AUTO_CYCLE_LENGTH if cycle_length in (AUTOTUNE, None) else cycle_length
        return self._then(
            Interleave(
                self.node,
                function("interleave", "map_func", map_func),
                integer("interleave", "cycle_length", cycle_length, 1),
                integer("interleave", "block_length", block_length, 1),
            )
        )
