"""The image kernels. Their arguments hold raw addresses, which the caller keeps alive."""

import ctypes
from collections.abc import Sequence
from typing import Any, TypeAlias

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


File: TypeAlias = bytes | memoryview
"""A view is writable, contiguous and not empty."""


def addresses(files: Sequence[File]) -> NDArray[np.int64]:
    pointers: Any = (ctypes.c_char_p * len(files))()
    pointers[:] = [f if isinstance(f, bytes) else ctypes.addressof(ctypes.c_char.from_buffer(f)) for f in files]
    return np.frombuffer(pointers, np.int64)


def spans(files: Sequence[File]) -> NDArray[np.int64]:
    """A row with the address and the size of each."""
    return np.stack([addresses(files), np.array(list(map(len, files)), np.int64)], 1)


def jpeg_headers(files: NDArray[np.int64]) -> NDArray[Any]:
    """For the files with these `spans`."""
    headers = np.empty(len(files), HEADER)
    ops.jpeg_headers.default(torch.from_numpy(headers.view(np.uint8)), torch.from_numpy(files))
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


def file_sizes(sizes: NDArray[np.int64], paths: NDArray[np.int64]) -> None:
    """Set each size to that of the file whose path is at this address, or to minus its errno."""
    ops.file_sizes.default(torch.from_numpy(sizes), torch.from_numpy(paths))


def read_files(sizes: NDArray[np.int64], paths: NDArray[np.int64], outs: NDArray[np.int64]) -> None:
    """Read each file to its address in `outs`, and set its size to what was read, or to minus its errno."""
    ops.read_files.default(*map(torch.from_numpy, (sizes, paths, outs)))
