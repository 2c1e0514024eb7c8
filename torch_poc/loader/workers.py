"""Sets a worker up as torch's loader does, and stacks its batches straight into staging memory."""

import operator
import random
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.utils.data import default_collate
from torch.utils.data._utils import collate as torch_collate
from torch.utils.data._utils import worker as torch_worker

from torch_poc.core.collate import Allocator, heap, is_plain
from torch_poc.runtime.placement import Placement

if TYPE_CHECKING:
    from torch_poc.loader import DataLoader


def draw_seed(generator: torch.Generator | None) -> int:
    return int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator))


@dataclass(frozen=True)
class Setup:
    """What a worker does first."""

    dataset: Any
    count: int
    base_seed: int
    init_fn: Callable[[int], None] | None
    placement: Placement | None

    @classmethod
    def of(cls, loader: "DataLoader[Any]", dataset: Any, base_seed: int) -> "Setup":
        return cls(dataset, loader.num_workers, base_seed, loader.worker_init_fn, loader._placement)

    @property
    def dispensable(self) -> bool:
        return self.init_fn is None and self.placement is None

    def enter(self, worker: int) -> None:
        seed = self.base_seed + worker
        random.seed(seed)
        torch.manual_seed(seed)
        np.random.seed(torch_worker._generate_state(self.base_seed, worker))
        torch_worker._worker_info = torch_worker.WorkerInfo(
            id=worker, num_workers=self.count, seed=seed, dataset=self.dataset
        )
        if self.placement is not None:
            self.placement(worker)

    def __call__(self, worker: int) -> None:
        self.enter(worker)
        if self.init_fn is not None:
            self.init_fn(worker)
        _take_over_stacking()


_KIND = operator.attrgetter("dtype", "requires_grad")
_allocator: ContextVar[Allocator] = ContextVar("allocator", default=heap)


def collate_into(fn: Callable[[Any], Any], samples: Any, allocate: Allocator) -> Any:
    """`fn(samples)`, with the tensors that `default_collate` stacks for it taken from `allocate`."""
    if allocate is heap:
        return fn(samples)
    token = _allocator.set(allocate)
    try:
        if fn is default_collate:
            return torch_collate.collate(
                samples, collate_fn_map={**torch_collate.default_collate_fn_map, **_stacking()}
            )
        return fn(samples)
    finally:
        _allocator.reset(token)


def _stack(batch: Sequence[torch.Tensor], *, collate_fn_map: Any = None) -> torch.Tensor:
    first = batch[0]
    # In torch's workers the first sample's dtype is the batch's; without workers, dtypes are promoted.
    if is_plain(first) and first.is_cpu and (torch_worker._worker_info or len(set(map(_KIND, batch))) == 1):
        return torch.stack(tuple(batch), out=_allocator.get()((len(batch), *first.shape), first.dtype))
    if first.is_nested or first.layout is not torch.strided:
        return torch_collate.collate_tensor_fn(batch)  # type: ignore[no-any-return]
    return torch.stack(tuple(batch))


def _stacking() -> dict[Any, Any]:
    """Our handler for tensors, unless the user has registered one."""
    unchanged = torch_collate.default_collate_fn_map.get(torch.Tensor) is torch_collate.collate_tensor_fn
    return {torch.Tensor: _stack} if unchanged else {}


def _take_over_stacking() -> None:
    """In a worker, `default_collate` would stack into /dev/shm, also when a user's `collate_fn` calls it."""
    torch_collate.default_collate_fn_map.update(_stacking())
