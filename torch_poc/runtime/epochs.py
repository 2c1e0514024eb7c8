"""The epoch counter and root seed of a dataset, shared with the DataLoader workers that iterate it."""

import fcntl
import multiprocessing
import os
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from multiprocessing.context import get_spawning_popen
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import IterableDataset, get_worker_info

from torch_poc.runtime.shared import Mapping, SharedFile

# A cell is one page of int64: these four, then a ring with a row for each recent pass of workers.
_NEXT_EPOCH, _SEED, _STARTS, _PASSES = range(4)
_CELL, _RING = 512, 127
_NO_SEED = -1

_lock = threading.RLock()
_live: "weakref.WeakSet[Epochs]" = weakref.WeakSet()


class Epochs:
    """Numbers the passes over one dataset.

    The numbers are private until the process forks or spawns, and shared from then on. Only DataLoader workers
    use what they inherit; any other child, a rank say, goes on alone from the values at its start.
    """

    def __init__(self, seeded_by: "Epochs | None" = None) -> None:
        self.seeded_by = seeded_by
        """The counter that holds the root seed, if not this one."""
        self._own = [0, _NO_SEED, 0]
        self._shared: tuple[SharedFile, int, NDArray[np.int64]] | None = None
        self._pid = os.getpid()
        self._joined = 0
        _live.add(self)

    def share_of_stream(self) -> tuple[int, int]:
        """This process's number among the workers that split the stream, and their count."""
        info = get_worker_info()
        if info is None or self._pid == os.getpid() or not isinstance(info.dataset, IterableDataset):
            return 0, 1
        return info.id, info.num_workers

    def in_worker(self) -> bool:
        """Whether this is a DataLoader worker that got the dataset from its parent."""
        return self._pid != os.getpid() and self._shared is not None and get_worker_info() is not None

    def seed(self) -> int:
        """The root seed, drawn from torch's generator at its first use."""
        if self.seeded_by is not None:
            return self.seeded_by.seed()
        with self._cell() as cell:
            if cell[_SEED] == _NO_SEED:
                cell[_SEED] = _loader_seed() if self.in_worker() else int(torch.randint(1 << 62, (), device="cpu"))
            return int(cell[_SEED])

    def set(self, epoch: int | None = None, seed: int | None = None) -> None:
        if seed is not None and self.seeded_by is not None:
            self.seeded_by.set(seed=seed)
        with self._cell() as cell:
            if epoch is not None:
                cell[_NEXT_EPOCH], cell[_STARTS] = epoch, 0
            if seed is not None:
                cell[_SEED] = seed

    def peek(self) -> int:
        with self._cell() as cell:
            return int(cell[_NEXT_EPOCH])

    def starts(self) -> int:
        """How many passes have started the next epoch without counting."""
        with self._cell() as cell:
            return int(cell[_STARTS])

    def finish(self, epoch: int) -> None:
        """Count a pass that did not count when it started, unless the counter has moved since."""
        with self._cell() as cell:
            if cell[_NEXT_EPOCH] == epoch:
                cell[_NEXT_EPOCH], cell[_STARTS] = epoch + 1, 0

    def take(self, counts: bool = True) -> int:
        """The epoch of a pass that starts now. All the workers of one pass get the same."""
        with self._cell() as cell:
            epoch = int(cell[_NEXT_EPOCH])
            if self.in_worker():
                info = get_worker_info()
                assert info is not None
                self._joined += 1
                # Processes are numbered as they are made. That tells two sets of workers apart even
                # when a reseeded generator gave them the same seed.
                first = (multiprocessing.current_process()._identity or (0,))[-1] - info.id
                ring = cell[-4 * _RING :].reshape(_RING, 4)
                for seed, joined, other_first, other_epoch in ring.tolist():
                    if (seed, joined) == (_loader_seed(), self._joined) and abs(first - other_first) < info.num_workers:
                        return int(other_epoch)
                ring[cell[_PASSES] % _RING] = _loader_seed(), self._joined, first, epoch
                cell[_PASSES] += 1
            cell[_NEXT_EPOCH if counts else _STARTS] += 1
            return epoch

    @contextmanager
    def _cell(self) -> Iterator[Any]:
        with _lock:
            if self._pid != os.getpid() and not self.in_worker():
                self._pid, self._shared = os.getpid(), None
            if self._shared is None:
                yield self._own
                return
            file, _, cell = self._shared
            fcntl.lockf(file.fd, fcntl.LOCK_EX)
            try:
                yield cell
            finally:
                fcntl.lockf(file.fd, fcntl.LOCK_UN)

    def _snapshot(self) -> None:
        with self._cell() as cell:
            self._own = [int(number) for number in cell[:_PASSES]]

    def __getstate__(self) -> tuple[Any, ...]:
        self._snapshot()
        if get_spawning_popen() is None:  # An ordinary pickle or copy counts on its own.
            return self.seeded_by, self._own, None, None
        _share([self])
        assert self._shared is not None
        return self.seeded_by, self._own, self._pid, self._shared[:2]

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        seeded_by, own, pid, shared = state
        Epochs.__init__(self, seeded_by)
        self._own = list(own)
        if shared is not None:
            file, index = shared
            self._pid, self._shared = pid, (file, index, _cells(file, index + 1)[index])


def _loader_seed() -> int:
    info = get_worker_info()
    assert info is not None
    return (info.seed - info.id) % (1 << 62)


def _cells(file: SharedFile, count: int) -> NDArray[np.int64]:
    return Mapping(file, 0, count * _CELL * 8).view().view(np.int64).reshape(count, _CELL)


def _share(counters: Sequence[Epochs]) -> None:
    with _lock:
        if private := [counter for counter in counters if counter._shared is None]:
            file = SharedFile.create(len(private) * _CELL * 8)
            for index, (counter, cell) in enumerate(zip(private, _cells(file, len(private)), strict=True)):
                cell[:_PASSES] = counter._own
                counter._shared = file, index, cell


def _before_fork() -> None:
    _lock.acquire()
    counters = [counter for ref in _live.data.copy() if (counter := ref())]  # type: ignore[attr-defined]
    for counter in counters:
        counter._snapshot()
    _share(counters)


def _in_child() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(before=_before_fork, after_in_parent=lambda: _lock.release(), after_in_child=_in_child)
