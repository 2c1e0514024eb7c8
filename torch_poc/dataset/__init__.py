"""`Dataset`, a thin fluent wrapper around a node. Its methods live in one file for each group of them."""

from typing import Any, TypeVar

from torch.utils.data import IterableDataset

from torch_poc.dataset.asking import Asking
from torch_poc.dataset.combining import Combining
from torch_poc.dataset.decoding import Decoding
from torch_poc.dataset.elements import Elements
from torch_poc.dataset.grouping import Grouping
from torch_poc.dataset.imaging import Imaging
from torch_poc.dataset.ordering import Ordering
from torch_poc.dataset.ranks import Ranks
from torch_poc.dataset.running import Running
from torch_poc.iterator import Iterator

T = TypeVar("T")


class Dataset(Asking, Combining, Decoding, Elements, Grouping, Imaging, Ordering, Ranks, Running, IterableDataset[T]):
    """A pipeline: a frozen description of a stream. Each method gives a new one, and `iter` runs it.

    The elements and their order depend on the description, its seeds and the epoch, and on nothing else.
    Each pass is the next epoch.
    """

    def __iter__(self) -> Iterator[T]:
        iterator: Iterator[T] = Iterator()
        iterator.initialize(self)
        return iterator

    def __getitem__(self, index: Any) -> T:
        raise TypeError("a tp.Dataset is a stream, and has no indices: use skip(i) and take(n).")
