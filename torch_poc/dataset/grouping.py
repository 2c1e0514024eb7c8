"""Dataset's methods that group elements."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch_poc.core.errors import function, integer
from torch_poc.dataset.base import Base
from torch_poc.ops.batch import Batch
from torch_poc.ops.map import Map

if TYPE_CHECKING:
    from torch_poc.dataset import Dataset


class Grouping(Base):
    def batch(
        self, batch_size: int, drop_last: bool = False, collate_fn: Callable[[list[Any]], Any] | None = None
    ) -> "Dataset[Any]":
        """Stack each `batch_size` elements into one with the same tree.

        Numbers, arrays, tensors and lists of numbers stack into tensors, and other leaves gather in a list.
        A batch that holds a failed element fails as a whole, so the count of batches stays true.

        Args:
            drop_last: Whether to leave out a short last batch.
            collate_fn: Makes a batch from a list of elements, in place of stacking.

        Example:
            >>> list(tp.range(5).batch(3))
            [tensor([0, 1, 2]), tensor([3, 4])]
        """
        step = Batch(self.node, integer("batch", "batch_size", batch_size, 1), bool(drop_last), collate_fn is None)
        return self._then(step if collate_fn is None else Map(step, function("batch", "collate_fn", collate_fn)))
