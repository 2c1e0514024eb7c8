"""num_workers="auto" for a torch dataset: measures each epoch, and chooses the next one's number of workers."""

from time import perf_counter
from typing import TYPE_CHECKING, Any

from torch.utils.data import IterableDataset

from torch_poc.core import tree
from torch_poc.loader.fetching import Here, InWorkers
from torch_poc.runtime.resources import memory_budget
from torch_poc.runtime.transfer import Transfer
from torch_poc.runtime.tuning import MOST_PROCESSES, Load, Tuner

if TYPE_CHECKING:
    from torch_poc.loader import DataLoader

_SHORTEST_SECONDS = 0.05
"""Shorter epochs are judged several together."""
_WARM_SECONDS = 1.0
"""A shorter epoch that had to start persistent workers says nothing of those that follow."""


class WorkerCount:
    def __init__(self, loader: "DataLoader[Any]") -> None:
        needs_workers = loader.worker_init_fn or loader.worker_devices or loader.timeout
        least = int(bool(needs_workers) or isinstance(loader.dataset, IterableDataset))
        self._tuner = Tuner(loader.num_workers, least, MOST_PROCESSES, threads=False)
        self._depth = (loader.prefetch_factor or 2) + 1
        self._load = Load()
        self._persistent, self._cold = loader.persistent_workers, False
        self._since: float | None = None
        """When the last batch was delivered, or the epoch began. None in an epoch that does not count."""

    def for_next_epoch(self, resuming: bool) -> int:
        width = self._tuner.width
        if self._cold and self._load.wall < _WARM_SECONDS:
            self._load = Load()
        elif self._load.wall > _SHORTEST_SECONDS:
            self._tuner.observe(self._load)
            self._load = Load()
        self._cold = self._persistent and self._tuner.width not in (0, width)
        self._since, self._starting = None if resuming else perf_counter(), True
        return self._tuner.width

    def timed(self, batches: Here | InWorkers, transfer: Transfer) -> Any:
        """`batches.next(transfer)`, measured. Starting the workers counts as waiting for the first batch."""
        start = perf_counter()
        batch = batches.next(transfer)
        if self._since is not None:
            load, now = self._load, perf_counter()
            ticket = batches.delivered if isinstance(batches, InWorkers) else None
            load.elements += 1
            load.wall += now - self._since
            load.stalled += now - (self._since if self._starting else start)
            load.busy += ticket.seconds if ticket else now - start
            load.cpu += ticket.cpu_seconds if ticket else now - start
            if self._starting:  # Staging memory is the batches in flight, for every worker.
                affordable = 4 * memory_budget() // (self._depth * tree.nbytes(batch) + 1)
                self._tuner.most = max(1, min(MOST_PROCESSES, affordable))
            self._since, self._starting = now, False
        return batch
