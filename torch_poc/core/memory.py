"""Host memory for batches. Pages fresh from the system cost several times the copy that fills them."""

import math
import weakref
from collections import deque
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import torch
from numpy.typing import NDArray

_SMALL = 64 << 10
"""torch allocates less than this. glibc is slow to reuse its aligned allocations, and grows by hundreds of them."""
_LARGE = 31 << 20
"""glibc never reuses the pages of an allocation much larger than this."""
_ALIGNMENT = 64
_spare: deque[NDArray[np.uint8]] = deque(maxlen=2)

# Smaller ones it reuses only up to the largest size that the process has freed so far. This touches no page.
np.empty(_LARGE, np.uint8)


def heap(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """An empty host tensor. A large one may get the memory of one to which nothing refers any more."""
    if (nbytes := math.prod(shape) * dtype.itemsize) < _SMALL:
        return torch.empty(shape, dtype=dtype, device="cpu")
    size, memory = nbytes + _ALIGNMENT, None
    if size > _LARGE:
        with suppress(IndexError):
            memory = _spare.pop()
    if memory is None or not size <= len(memory) <= 2 * size:
        memory = np.empty(size, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    lent = memory[start : start + nbytes]
    if size > _LARGE:
        weakref.finalize(lent, _spare.append, memory)
    return torch.frombuffer(lent, dtype=dtype).view(tuple(shape))
