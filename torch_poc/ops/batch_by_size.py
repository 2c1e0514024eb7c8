"""batch_by_size: batches under a budget, cut from a sorted buffer."""

import heapq
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from torch_poc.core import seeds
from torch_poc.core.block import EMPTY, Block, failed, join
from torch_poc.core.context import Context
from torch_poc.core.cursor import Cursor, Overflow, Relay, State, read_fully
from torch_poc.core.pad import Padder
from torch_poc.ops.batch import Batches, Grouped, as_list
from torch_poc.ops.judging import measured, open_measuring


@dataclass(frozen=True, eq=False, repr=False)
class BatchBySize(Grouped):
    name = "batch_by_size"
    differs_by_epoch = True
    size_fn: Callable[[Any], Any]
    max_size: float
    buffer_size: int
    stack: bool = True
    group: int = 1
    padded: bool = True
    padding_values: Any = None
    seed: int = 0

    def spec(self) -> Any:
        return Padder().spec(self.input.spec(), None) if self.stack else None

    def checked(self, size: Any) -> float:
        if not 0 <= size <= self.max_size:
            raise ValueError(
                f"an element's size must be from 0 to max_size, {self.max_size}, but is {size}. Filter or cut such "
                "elements, or raise max_size."
            )
        return float(size)

    def cut(self, sizes: list[float]) -> list[int]:
        """The bounds of the fewest batches of these rising sizes."""
        bounds, cost = [0], 0.0
        for i, size in enumerate(sizes):
            cost = (i + 1 - bounds[-1]) * size if self.padded else cost + size
            if cost > self.max_size:
                bounds.append(i)
                cost = size
        return [*bounds, len(sizes)] if sizes else bounds

    def open(self, ctx: Context, state: State) -> Cursor:
        return Overflow(_BySizeCursor(self, ctx, *(state or (None, 0))))


class _BySizeCursor(Relay):
    """Batches each run of `buffer_size` elements on its own. A run's failures follow its batches."""

    def __init__(self, step: BatchBySize, ctx: Context, inner: State, count: int) -> None:
        self.step, self.count = step, count
        self.seed = seeds.derive(step.name, ctx.seed_for(step, step.seed))
        self.combine = Padder(None, step.padding_values) if step.stack else as_list
        self.input = open_measuring(step, ctx, inner, step.size_fn, step.checked)

    def read(self, n: int) -> Block:
        loaded, sizes = measured(read_fully(self.input, self.step.buffer_size))
        if not loaded:
            return EMPTY
        order = np.argsort(sizes, kind="stable")
        order = order[~np.isin(order, list(loaded.failures))]
        bounds = self.step.cut(sizes[order].tolist())
        bounds = _halved(bounds, -(self.count + len(bounds) - 1) % self.step.group)
        batches = Batches(loaded[order], np.array(bounds), self.combine)[self._shuffled(len(bounds) - 1)]
        self.count += len(batches)
        return join([batches, *[failed(loaded.failures[i]) for i in sorted(loaded.failures)]])

    def _shuffled(self, count: int) -> Any:
        """Whole groups in a random order, or training would see lengths rise and fall with each run."""
        group, order = self.step.group, np.arange(count)
        head = min(-self.count % group, count)  # These finish a group that the run before had too few elements for.
        if whole := (count - head) // group:
            groups = order[head : head + whole * group].reshape(whole, group)
            groups[:] = groups[seeds.shuffled_runs(self.seed, self.count, whole, whole)]
        return order

    def state(self) -> State:
        return self.input.state(), self.count


def _halved(bounds: list[int], more: int) -> list[int]:
    """With up to `more` batches more, made by halving those of the most elements."""
    heap = [(start - stop, start) for start, stop in pairwise(bounds)]
    heapq.heapify(heap)
    for _ in range(more if heap else 0):
        if (count := -heap[0][0]) > 1:
            start = heapq.heapreplace(heap, (-(count // 2), heap[0][1]))[1]
            heapq.heappush(heap, (count // 2 - count, start + count // 2))
    return [*sorted(start for _, start in heap), bounds[-1]]
