"""Token windows from a URL. They are fetched as they are read, in one sweep where they lie close together."""

from collections.abc import Hashable, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import torch

from torch_poc.core.block import Block, Indices, Objects
from torch_poc.core.collate import Allocator, heap
from torch_poc.core.errors import DataError, Failure
from torch_poc.core.selection import Selection
from torch_poc.formats.records import ADDRESS, FILE, NUMBER, OFFSET, SIZE, Records, gather
from torch_poc.ops.indexed import IndexedCursor
from torch_poc.storage.download import Download

if TYPE_CHECKING:
    from torch_poc.formats.tokens import ReadTokens

_SWEEP_BYTES = 1 << 20
"""The most that one block spans; windows that lie further apart than this get a request each."""


class RemoteWindows(IndexedCursor):
    def __init__(self, node: "ReadTokens", selection: Selection, position: int) -> None:
        super().__init__(self._fetch, selection, selection.count(node.cardinality()), position)
        self.node, self.window = node, node.length * node.width
        apart = selection.step * node.stride * node.width
        self.sweeps = selection.lookup is None and apart <= _SWEEP_BYTES
        self.most = _SWEEP_BYTES // max(self.window, apart * self.sweeps) + 1
        self.source = cast(Download, node.file.open(sequential=self.sweeps))

    def read(self, n: int) -> Block:
        return super().read(min(n, self.most))

    def _fetch(self, positions: Indices) -> Block:
        node, key = self.node, hash(self.node.path)
        offsets = node.offsets(positions)
        try:
            data, starts = self._bytes(offsets)
        except (DataError, FileNotFoundError) as error:
            return Objects.of([Failure(error)] * len(positions))
        rows, address = np.empty((len(positions), 5), np.int64), data.__array_interface__["data"][0]
        rows[:, ADDRESS], rows[:, SIZE], rows[:, FILE] = address + starts, self.window, key
        rows[:, NUMBER], rows[:, OFFSET] = positions, offsets
        block = HeldWindows(rows, {address: data}, {key: node.path})
        block.length, block.dtype = node.length, node.dtype
        return block

    def _bytes(self, offsets: Indices) -> tuple[Any, Indices]:
        """A buffer, and where each window starts in it."""
        if not self.sweeps:
            data = b"".join(self.source.read_ranges(offsets.tolist(), self.window))
            return np.frombuffer(data, np.uint8), np.arange(len(offsets)) * self.window
        buffer = np.empty(offsets[-1] - offsets[0] + self.window, np.uint8)
        self.source.seek(int(offsets[0]))
        filled = 0
        while filled < len(buffer):
            filled += self.source.readinto(buffer[filled:])
        return buffer, offsets - offsets[0]

    def close(self) -> None:
        self.source.close()


class HeldWindows(Records):
    length: int
    dtype: str

    @property
    def kind(self) -> Hashable:
        return HeldWindows, self.length, self.dtype

    @property
    def loaded_nbytes(self) -> int:
        return 8 * self.length * len(self)

    def _tokens(self, start: int, stop: int) -> Any:
        return gather(self.rows[start:stop]).numpy().view(self.dtype).reshape(-1, self.length)

    def load(self, allocate: Allocator = heap) -> Objects:
        return Objects([torch.from_numpy(row.astype(np.int64)) for row in self._tokens(0, len(self))])

    def batches(self, bounds: Sequence[int], allocate: Allocator) -> list[Any]:
        outs = [allocate((b - a, self.length), torch.int64) for a, b in pairwise(bounds)]
        for out, (a, b) in zip(outs, pairwise(bounds), strict=True):
            out.numpy()[...] = self._tokens(a, b)
        return outs
