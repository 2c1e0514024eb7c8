"""bucket_by_sequence_length: batches of elements of similar lengths."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from torch_poc.core import spec
from torch_poc.core.block import EMPTY, Block, Objects, failed, join
from torch_poc.core.collate import collate
from torch_poc.core.context import Context
from torch_poc.core.cursor import Cursor, Overflow, Relay, State, ahead
from torch_poc.core.errors import CheckpointError
from torch_poc.core.pad import Padder
from torch_poc.ops.batch import Batches, Combine, Grouped
from torch_poc.ops.elementwise import MOST_CALLS
from torch_poc.ops.judging import measured, open_measuring
from torch_poc.ops.revisit import Revisit


@dataclass(frozen=True, eq=False, repr=False)
class BucketByLength(Grouped):
    name = "bucket_by_sequence_length"
    element_length_func: Callable[[Any], Any]
    bucket_boundaries: tuple[int, ...]
    bucket_batch_sizes: tuple[int, ...]
    padded_shapes: Any = None
    padding_values: Any = None
    pad_to_bucket_boundary: bool = False
    no_padding: bool = False
    drop_last: bool = False

    def __post_init__(self) -> None:
        edges, sizes = self.bucket_boundaries, self.bucket_batch_sizes
        if len(sizes) != len(edges) + 1:
            raise ValueError(f"{self.name}: {len(edges)} boundaries need {len(edges) + 1} sizes, not {len(sizes)}.")
        if list(edges) != sorted(edges):
            raise ValueError(f"{self.name}: bucket_boundaries must rise, but are {list(edges)}.")
        if self.pad_to_bucket_boundary and not edges:
            raise ValueError(f"{self.name}: pad_to_bucket_boundary needs a boundary.")

    def spec(self) -> Any:
        sizes = set(self.bucket_batch_sizes)
        count = sizes.pop() if self.drop_last and len(sizes) == 1 else None
        own = self.input.spec()
        return spec.merged(self.name, [self.padder(i).spec(own, count) for i in range(len(self.bucket_batch_sizes))])

    def padder(self, bucket: int) -> Padder:
        edges = self.bucket_boundaries
        limit = edges[min(bucket, len(edges) - 1)] - 1 if self.pad_to_bucket_boundary else None
        return Padder() if self.no_padding else Padder(self.padded_shapes, self.padding_values, limit)

    def checked(self, length: Any) -> float:
        if self.pad_to_bucket_boundary and length >= self.bucket_boundaries[-1]:
            raise ValueError(
                f"with pad_to_bucket_boundary, each length must be below the last boundary, "
                f"{self.bucket_boundaries[-1]}, but this is {length}."
            )
        return float(length)

    def open(self, ctx: Context, state: State) -> Cursor:
        return Overflow(_BucketCursor(self, ctx, *(state or (None, 0, ()))))


@dataclass
class _Bucket:
    mark: State
    """The input's state before the first element."""
    first: int
    last: int = 0
    """The input positions of the first and the last element."""
    items: list[Any] = field(default_factory=list)


class _BucketCursor(Relay):
    def __init__(self, step: BucketByLength, ctx: Context, inner: State, seen: int, saved: State) -> None:
        self.step, self.seen = step, seen
        count = len(step.bucket_batch_sizes)
        self.combines: list[Combine] = [collate if step.no_padding else step.padder(i) for i in range(count)]
        self.buckets = {number: _Bucket(mark, first, last) for number, mark, first, last, _ in saved}
        self._refill(ctx)
        if [len(bucket.items) for bucket in self.buckets.values()] != [row[-1] for row in saved]:
            raise CheckpointError(
                f"{step.label()}: its buckets now fill otherwise than before the checkpoint. The data must be the "
                "same, and each function up to here must depend on its argument alone."
            )
        self.input = self._open(ctx, inner)

    def _open(self, ctx: Context, state: State) -> Cursor:
        step = self.step
        return open_measuring(step, ctx, state, step.element_length_func, step.checked)

    def _sorted(self, block: Block) -> tuple[Objects, list[int]]:
        """The elements, and the bucket of each; -1 for a failure."""
        loaded, lengths = measured(block)
        numbers = np.searchsorted(self.step.bucket_boundaries, lengths, "right")
        numbers[list(loaded.failures)] = -1
        return loaded, numbers.tolist()

    def _refill(self, ctx: Context) -> None:
        """Read again only those stretches of the input in which a bucket's elements lie."""
        buckets = self.buckets
        with Revisit(self._open, ctx) as input:
            for bucket in sorted(buckets.values(), key=lambda bucket: bucket.first):
                input.go(bucket.mark, bucket.first)
                while (start := input.position) <= bucket.last and (block := input.read(bucket.last + 1 - start)):
                    loaded, numbers = self._sorted(block)
                    for position, (item, number) in enumerate(zip(loaded.items, numbers, strict=True), start):
                        if number in buckets and position >= buckets[number].first:
                            buckets[number].items.append(item)

    def read(self, n: int) -> Block:
        batches: list[Block] = []
        buckets, sizes = self.buckets, self.step.bucket_batch_sizes
        while not batches:
            mark, start = self.input.state(), self.seen
            if not (block := self.input.read(min(n * max(sizes), MOST_CALLS))):
                rest = [self._batch(number) for number in sorted(buckets)]
                return EMPTY if self.step.drop_last else join(rest)
            loaded, numbers = self._sorted(block)
            self.seen += len(numbers)
            for i, (item, number) in enumerate(zip(loaded.items, numbers, strict=True)):
                if number < 0:
                    batches.append(failed(loaded.failures[i]))
                    continue
                if (bucket := buckets.get(number)) is None:
                    bucket = buckets[number] = _Bucket(ahead(mark, i), start + i)
                bucket.items.append(item)
                bucket.last = start + i
                if len(bucket.items) == sizes[number]:
                    batches.append(self._batch(number))
        return join(batches)

    def _batch(self, number: int) -> Block:
        items = self.buckets.pop(number).items
        combine = self.combines[number if self.step.pad_to_bucket_boundary else 0]
        return Batches(Objects(items), np.array([0, len(items)]), combine)

    def state(self) -> State:
        saved = [(number, b.mark, b.first, b.last, len(b.items)) for number, b in self.buckets.items()]
        return self.input.state(), self.seen, saved
