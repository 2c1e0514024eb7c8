"""A binding of nvJPEG's batch decoder. The library is found at run time, so no build needs it."""

import ctypes
import functools
import sys
from collections.abc import Sequence
from contextlib import suppress
from ctypes import byref, c_int, c_size_t, c_uint, c_void_p
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torch_poc.native.images import addresses

CONSTANTS = {
    "NVJPEG_BACKEND_GPU_HYBRID": (GPU_HYBRID := 2),
    "NVJPEG_BACKEND_HARDWARE": (HARDWARE := 3),
    "NVJPEG_OUTPUT_RGBI": (_INTERLEAVED_RGB := 5),
    "NVJPEG_CSS_444": (_FULL_CHROMA := 0),
    "NVJPEG_FLAGS_UPSAMPLING_WITH_INTERPOLATION": (_SMOOTH_CHROMA := 32),
    "NVJPEG_STATUS_ALLOCATOR_FAILURE": (_OUT_OF_MEMORY := 5),
}
_P = c_void_p
SIGNATURES: dict[str, list[Any]] = {
    "nvjpegCreateEx": [c_int, _P, _P, c_uint, _P],
    "nvjpegJpegStateCreate": [_P, _P],
    "nvjpegJpegStreamCreate": [_P, _P],
    "nvjpegJpegStreamParseHeader": [_P, _P, c_size_t, _P],
    "nvjpegDecodeParamsCreate": [_P, _P],
    "nvjpegDecodeParamsSetROI": [_P, c_int, c_int, c_int, c_int],
    "nvjpegDecodeBatchedSupported": [_P, _P, _P],
    "nvjpegDecodeBatchedPreAllocate": [_P, _P, c_int, c_int, c_int, c_int, c_int],
    "nvjpegDecodeBatchedInitialize": [_P, _P, c_int, c_int, c_int],
    "nvjpegDecodeBatched": [_P] * 6,
    "nvjpegDecodeBatchedEx": [_P] * 7,
}
# These take about a microsecond, and are made for each image: giving up the GIL would cost far more.
_QUICK = {"nvjpegJpegStreamParseHeader", "nvjpegDecodeBatchedSupported", "nvjpegDecodeParamsSetROI"}
IMAGE = np.dtype([("channel", "i8", 4), ("pitch", "i8", 4)])
ROI = True
PREALLOCATE = True


@functools.cache
def library() -> ctypes.CDLL | None:
    """From NVIDIA's wheel, or else the system's; None if there is neither."""
    wheels = [path for folder in sys.path for path in sorted(Path(folder).glob("nvidia/*/lib/libnvjpeg.so.*"))]
    for path in [*map(str, wheels), "libnvjpeg.so.13", "libnvjpeg.so.12"]:
        with suppress(OSError, AttributeError):
            found, holding = ctypes.CDLL(path), ctypes.PyDLL(path)
            for name, arguments in SIGNATURES.items():
                setattr(found, name, function := (holding if name in _QUICK else found)[name])
                function.argtypes = arguments
            return found
    return None


class Decoder:
    """Decodes on the GPU that was current when it was opened. One thread uses it at a time; it is never freed."""

    def __init__(self, api: ctypes.CDLL, handle: c_void_p, hardware: bool) -> None:
        self.api, self.handle, self.hardware = api, handle, hardware
        self.state, self.parsed = self._create(api.nvjpegJpegStateCreate), self._create(api.nvjpegJpegStreamCreate)
        self.regions: list[int | None] = []
        if hardware and PREALLOCATE:  # Makes it keep its buffers in a pool.
            api.nvjpegDecodeBatchedPreAllocate(handle, self.state, 1, 1, 1, _FULL_CHROMA, _INTERLEAVED_RGB)

    @classmethod
    def open(cls, backends: Sequence[int]) -> "Decoder | None":
        """With the first of these back ends that the GPU has; None without any, or without the library."""
        api, handle = library(), c_void_p()
        for backend in backends:
            if api is not None and not api.nvjpegCreateEx(backend, None, None, _SMOOTH_CHROMA, byref(handle)):
                return cls(api, handle, backend == HARDWARE)
        return None

    @property
    def crops(self) -> bool:
        """Whether it writes only a region of each image."""
        return self.hardware and ROI

    def accepts(self, file: bytes) -> bool:
        refusal = c_int(1)
        if not self.api.nvjpegJpegStreamParseHeader(self.handle, file, len(file), self.parsed):
            self.api.nvjpegDecodeBatchedSupported(self.handle, self.parsed, byref(refusal))
        return not refusal.value

    def decode(self, files: Sequence[bytes], regions: NDArray[Any], outs: NDArray[Any], stream: int) -> bool:
        """Queue the decoding of files to interleaved RGB. False if it cannot read one of them.

        Wait for the stream before the next call.

        Args:
            regions: The top, left, height and width to write of each; the whole image unless it `crops`.
            outs: The address and the pitch of each.
        """
        api, images = self.api, np.zeros(len(files), IMAGE)
        images["channel"][:, 0], images["pitch"][:, 0] = outs.T
        arrays = [addresses(files), np.array([len(file) for file in files], np.int64), images]
        if self.crops:
            self.regions += [self._create(api.nvjpegDecodeParamsCreate) for _ in files[len(self.regions) :]]
            for region, (top, left, height, width) in zip(self.regions, regions.tolist(), strict=False):
                api.nvjpegDecodeParamsSetROI(region, left, top, width, height)
            arrays.append(np.array(self.regions, np.int64))
        call = api.nvjpegDecodeBatchedEx if self.crops else api.nvjpegDecodeBatched
        status = api.nvjpegDecodeBatchedInitialize(self.handle, self.state, len(files), 1, _INTERLEAVED_RGB)
        status = status or call(self.handle, self.state, *[array.ctypes.data for array in arrays], stream)
        if status == _OUT_OF_MEMORY:
            raise MemoryError("decode_image: nvJPEG is out of GPU memory. Free some, or decode on the CPU.")
        return not status

    def _create(self, function: Any) -> int | None:
        created = c_void_p()
        if status := function(self.handle, byref(created)):
            raise RuntimeError(f"decode_image: {function.__name__} failed with status {status}.")
        return created.value
