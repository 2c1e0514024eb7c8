"""Which rank this process is, and a private line to the others."""

import atexit
import os
import pickle
import threading
import uuid
import weakref
from collections import Counter
from typing import Any

import torch
import torch.distributed as dist

from torch_poc.core import seeds


def has_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def launched() -> tuple[int, int]:
    """This process's rank and the world size: the default group's, or before that exists, the launcher's."""
    if has_group():
        return dist.get_rank(), dist.get_world_size()
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return 0, 1


class Channel:
    """A gloo group beside a training group, with the same members. It never meets that group's collectives."""

    def __init__(self, group: Any) -> None:
        self.name, self.pid = uuid.uuid4().hex, os.getpid()
        self.rank, self.size = group.rank(), group.size()
        # Not `new_group`, which every process of the job must call, and in one order.
        store = dist.PrefixStore("torch_poc", group.get_group_store())  # type: ignore[attr-defined]
        self._gloo: Any = dist.ProcessGroupGloo(store, self.rank, self.size, dist.default_pg_timeout)
        self._lock = threading.RLock()
        self._calls: Counter[str] = Counter()

    def span(self, value: int, what: str, key: object = None) -> tuple[int, int]:
        """The least and the greatest of the ranks' values. All must be doing `what`, with equal keys."""
        tag = seeds.derive(what, key) >> 2
        numbers = torch.tensor([tag, -tag, value, -value], device="cpu")
        with self._lock:
            self._gloo.allreduce(numbers, dist.ReduceOp.MAX).wait()
        high, low, most, least = numbers.tolist()
        if high != -low:
            raise RuntimeError(
                f"the ranks are out of step: rank {self.rank} is at {what}, and another is elsewhere. Every rank must "
                "call distribute and gather_state, and read the pipelines that exchange flags, in the same order."
            )
        return -least, most

    def gather(self, value: Any, what: str) -> list[Any]:
        """Each rank's value."""
        data = pickle.dumps(value)
        with self._lock:
            own = torch.frombuffer(bytearray(data.ljust(self.span(len(data), what)[1])), dtype=torch.uint8)
            everyone = [torch.empty_like(own) for _ in range(self.size)]
            self._gloo.allgather([everyone], [own]).wait()
        return [pickle.loads(part.numpy().tobytes()) for part in everyone]

    def common_seed(self, fingerprint: str, seed: int) -> int:
        """One seed for every group that distributes this pipeline, so that tensor-parallel peers see the same data.

        The first group to come sets it. No collective could: ranks outside these groups need not read data at all.
        """
        self._calls[fingerprint] += 1
        if self.size == dist.get_world_size():
            return seed
        store = dist.group.WORLD.get_group_store()  # type: ignore[union-attr]
        return int(store.compare_set(f"torch_poc/seed/{fingerprint}/{self._calls[fingerprint]}", "", str(seed)))


_by_group: "weakref.WeakKeyDictionary[Any, Channel]" = weakref.WeakKeyDictionary()
atexit.register(_by_group.clear)  # Gloo's threads must be joined before the interpreter goes.


def channel_of(step: str, group: Any) -> Channel | None:
    """For a process group, a device mesh of one dimension, or None for all ranks. Every member must ask."""
    if group is None and not has_group():
        return None
    if getattr(group, "ndim", 1) != 1:
        raise ValueError(f'{step}: give the mesh\'s data-parallel dimension, such as mesh["dp"], not the whole mesh.')
    group = dist.group.WORLD if group is None else group.get_group() if hasattr(group, "get_group") else group
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"{step}: group must be a process group that this rank is in, or a device mesh, not {group!r}.")
    if group not in _by_group:
        _by_group[group] = Channel(group)
    return _by_group[group]


def channel_named(name: str | None) -> Channel | None:
    """None if its group is gone, or it is another process's."""
    return next((c for c in _by_group.values() if (c.name, c.pid) == (name, os.getpid())), None)
