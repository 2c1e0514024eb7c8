"""Random orders as pure functions of a seed, in integer arithmetic that no NumPy or torch upgrade changes."""

import hashlib
import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from torch_poc.core.block import Indices

_LARGEST_TABLE = 1 << 16
_ROUNDS = 6


def derive(*parts: object) -> int:
    """A 64-bit hash of integers, strings and tuples of them."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little")


def keys(seed: int, positions: NDArray[np.integer]) -> NDArray[np.uint64]:
    """SplitMix64's output at these positions. No two positions get the same key."""
    x = positions.astype(np.uint64)
    x *= np.uint64(0x9E3779B97F4A7C15)
    x += np.uint64(seed)
    x ^= x >> np.uint64(30)
    x *= np.uint64(0xBF58476D1CE4E5B9)
    x ^= x >> np.uint64(27)
    x *= np.uint64(0x94D049BB133111EB)
    x ^= x >> np.uint64(31)
    return x


def shuffled_runs(seed: int, start: int, count: int, run: int) -> Indices:
    """The order of `count` elements from position `start`, each `run` of them permuted on its own."""
    # A key's low bits hold its index, which sorts several times faster than argsort and leaves no ties.
    # Only several short runs come at once, fewer than 2**24 elements, so a run's order never depends on `count`.
    low = np.uint64((1 << max(24, min(run, count).bit_length())) - 1)
    index = np.arange(count, dtype=np.uint64)
    order = keys(seed, index + np.uint64(start)) & ~low | index
    whole = count - count % run
    if whole:
        order[:whole].reshape(-1, run).sort()
    order[whole:].sort()
    return (order & low).view(np.int64)


def permutation(seed: int, size: int) -> Callable[[Indices], Indices]:
    """A random one-to-one function on `range(size)`, in bounded memory."""
    if size <= _LARGEST_TABLE:  # Where a Feistel network would reach too few of the possible orders.
        return shuffled_runs(seed, 0, size, max(size, 1)).__getitem__
    side = np.uint64(math.isqrt(size - 1) + 1)
    round_seeds = [derive(seed, i) for i in range(_ROUNDS)]

    def permute(positions: Indices) -> Indices:
        left, right = np.divmod(positions.astype(np.uint64), side)
        for round_seed in round_seeds:
            left += (keys(round_seed, right) >> np.uint64(32)) * side >> np.uint64(32)
            left, right = (right, np.minimum(left, left - side))  # Modulo side: the difference wraps if negative.
        result = (left * side + right).view(np.int64)
        if len(outside := np.flatnonzero(result >= size)):  # The square is a little larger than the range.
            result[outside] = permute(result[outside])
        return result

    return permute
