"""Datasets as `IterDataPipe`s. Nothing here registers a name with torch; `torch_poc.datapipes` does."""

import weakref
from typing import TYPE_CHECKING, Any

from torch.utils.data import IterDataPipe, get_worker_info
from torch.utils.data.graph import DataPipeGraph, traverse_dps

from torch_poc.core.node import UNKNOWN
from torch_poc.iterator.handle import Iterator
from torch_poc.runtime.epochs import Epochs

if TYPE_CHECKING:
    from torch_poc.dataset import Dataset

_running: "weakref.WeakKeyDictionary[Pipe, weakref.ref[Iterator[Any]]]" = weakref.WeakKeyDictionary()
"""Each pipe's iterator. It is no attribute, since torch pickles pipes, and weak, so that `break` frees it."""


class Pipe(IterDataPipe[Any]):
    """A pipe that runs the dataset which `pipeline` gives for each pass."""

    def pipeline(self) -> "Dataset[Any]":
        raise NotImplementedError

    def cardinality(self) -> int:
        """The number of elements, `tp.INFINITE` or `tp.UNKNOWN`."""
        return UNKNOWN

    def __iter__(self) -> Iterator[Any]:
        if previous := self._iterator():  # torch lets a pipe have one iterator at a time.
            previous.close()
        iterator: Iterator[Any] = iter(self.pipeline())
        _running[self] = weakref.ref(iterator)
        return iterator

    def reset(self) -> None:
        """Start the running pass again, if there is one."""
        if iterator := self._iterator():
            iterator.reset()

    def _iterator(self) -> Iterator[Any] | None:
        reference = _running.get(self)
        return reference() if reference else None

    def __len__(self) -> int:
        if (count := self.cardinality()) < 0:
            raise TypeError(f"{type(self).__name__} has no len(): it is endless, or only reading it can tell.")
        return count

    def __bool__(self) -> bool:
        return True


def next_pass(dataset: "Dataset[Any]", epochs: Epochs) -> "Dataset[Any]":
    """Give the next of `epochs` to a dataset that was built in this process, and which workers so do not split."""
    dataset.epochs.set(epochs.take(), epochs.seed())
    return dataset


class DatasetPipe(Pipe):
    def __init__(self, dataset: "Dataset[Any]") -> None:
        self.dataset = dataset

    def cardinality(self) -> int:
        return self.dataset.cardinality()

    def set_epoch(self, epoch: int) -> None:
        self.dataset.set_epoch(epoch)

    def pipeline(self) -> "Dataset[Any]":
        """Workers split the stream only where nothing else may shard it, since both would lose data."""
        info, dataset = get_worker_info(), self.dataset
        if info is None or not dataset.epochs.in_worker() or not isinstance(info.dataset, IterDataPipe):
            return dataset
        # It is nowhere in the graph if a function gave it, for one element of what may already be a shard.
        if self._sharded(traverse_dps(info.dataset)) == {False}:
            return dataset
        return next_pass(type(dataset)(dataset.node), dataset.epochs)

    def _sharded(self, graph: DataPipeGraph, later: bool = False) -> set[bool]:
        """For each place of this pipe in `graph`, whether a `sharding_filter` follows."""
        found = set()
        for pipe, inputs in graph.values():
            found |= {later} if pipe is self else self._sharded(inputs, later or hasattr(pipe, "apply_sharding"))
        return found
