"""Cheap checksums of what a sampler or a stream gave, by which a replay that gives something else is caught."""

import zlib
from array import array
from itertools import islice
from typing import Any

import numpy as np
import torch

from torch_poc.core import tree

_MOST_VALUES, _MOST_LEAVES = 64, 16


def checksum(value: Any, start: int = 0) -> int:
    """The same in every process. Large values are sampled, and objects of unknown classes count for nothing."""
    if type(value) is list:
        try:
            return zlib.crc32(array("q", value), start)
        except (TypeError, OverflowError):
            pass
    if isinstance(value, list | tuple):
        for item in value[:: len(value) // _MOST_VALUES + 1]:
            start = checksum(item, start)
        return start
    if isinstance(value, np.ndarray) or (
        type(value) is torch.Tensor and value.is_cpu and value.layout is torch.strided
    ):
        flat = value.reshape(-1)
        return checksum(flat[:: len(flat) // _MOST_VALUES + 1].tolist(), start)
    if isinstance(value, str | bytes):
        value = value[:256]
    return (
        zlib.crc32(repr(value).encode(), start) if isinstance(value, int | float | str | bytes | np.generic) else start
    )


class Trail:
    """A running checksum for each field of a stream's samples.

    A replay may augment differently, which does no harm. So it counts as the same stream if any field that tells
    samples apart, an id or a label say, comes out the same.
    """

    def __init__(self) -> None:
        self._first: dict[int, int] = {}
        self._sums: dict[int, int] = {}
        self._varied: set[int] = set()

    def add(self, sample: Any) -> None:
        for i, leaf in enumerate(islice(tree.leaves(sample), _MOST_LEAVES)):
            digest = checksum(leaf)
            if self._first.setdefault(i, digest) != digest:
                self._varied.add(i)
            self._sums[i] = zlib.crc32(digest.to_bytes(4, "little"), self._sums.get(i, 0))

    def state(self) -> dict[int, int]:
        return {i: self._sums[i] for i in self._varied or self._sums}

    def agrees(self, saved: dict[int, int]) -> bool:
        return not saved or any(self._sums.get(i) == digest for i, digest in saved.items())
