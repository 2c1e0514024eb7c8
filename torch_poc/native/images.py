"""The image kernels. Their arguments hold raw addresses, which the caller keeps alive."""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from torch_poc.native import launch, ops

# As in csrc/resample.h, which says what the fields mean.
AXIS = np.dtype([("origin", "f4"), ("step", "f4"), ("size", "i4"), ("count", "i4"), ("stride", "i8")])
JOB = np.dtype([("source", "i8"), ("pitch", "i8"), ("out", "i8"), ("plane", "i8"), ("axes", AXIS, 2)])

OTHER, DAMAGED, COMPLEX, BASELINE = range(4)
"""A file is no JPEG; or its markers break off; or it is whole; or it is also one baseline scan of grey or YCbCr."""
HEADER = np.dtype([("kind", "i8"), ("size", "i8", 2), ("channels", "i8"), ("orientation", "i8"), ("height_at", "i8")])
"""`channels` is 0 unless they are one or three, lossy and of 8 bits. `height_at` is the offset of the height in a
baseline file without restart markers, and else 0."""


def addresses(strings: Sequence[bytes]) -> NDArray[np.int64]:
    pointers = (ctypes.c_char_p * len(strings))()
    pointers[:] = strings
    return np.frombuffer(pointers, np.int64)


def jpeg_headers(files: Sequence[bytes]) -> NDArray[Any]:
    headers, sizes = np.empty(len(files), HEADER), np.array([len(file) for file in files], np.int64)
    ops.jpeg_headers.default(*map(torch.from_numpy, (headers.view(np.uint8), addresses(files), sizes)))
    return headers


def resample(jobs: NDArray[Any], table: torch.Tensor, cubic: bool) -> None:
    """Run jobs where `table` is; on a GPU, in one launch on the current stream."""
    raw = torch.from_numpy(jobs.view(np.uint8))
    if table.is_cpu:
        ops.resample.default(raw, table, cubic)
    elif len(jobs):
        pixels = int(jobs["axes"]["count"].prod(1).mean())
        raw = raw.pin_memory().to(table.device, non_blocking=True)
        launch("tp_resample", table.device, raw, len(jobs), pixels, table, table.itemsize, int(cubic))


def read_files(paths: Sequence[bytes]) -> list[bytes | int]:
    """Each file's contents, or its errno."""
    names, sizes = torch.from_numpy(addresses(paths)), np.empty(len(paths), np.int64)
    ops.file_sizes.default(torch.from_numpy(sizes), names)
    files = [bytes(max(size, 0)) for size in sizes.tolist()]  # Filled in place, before anyone else has seen them.
    ops.read_files.default(torch.from_numpy(sizes), names, torch.from_numpy(addresses(files)))
    return [file[:size] if size >= 0 else -size for file, size in zip(files, sizes.tolist(), strict=True)]
