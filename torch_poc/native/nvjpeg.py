"""A binding of nvJPEG's batch decoder. The library is found at run time, so no build needs it."""

import ctypes
import functools
import sys
from contextlib import suppress
from ctypes import byref, c_int, c_size_t, c_uint, c_void_p
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

CONSTANTS = {
    "NVJPEG_BACKEND_GPU_HYBRID": (GPU_HYBRID := 2),
    "NVJPEG_BACKEND_HARDWARE": (HARDWARE := 3),
    "NVJPEG_OUTPUT_RGBI": (_INTERLEAVED_RGB := 5),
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
    "nvjpegDecodeBatchedInitialize": [_P, _P, c_int, c_int, c_int],
    "nvjpegDecodeBatched": [_P] * 6,
    "nvjpegDecodeBatchedEx": [_P] * 7,
}
# These take about a microsecond, and are made for each image: giving up the GIL would cost far more.
_QUICK = {"nvjpegJpegStreamParseHeader", "nvjpegDecodeBatchedSupported", "nvjpegDecodeParamsSetROI"}
IMAGE = np.dtype([("channel", "i8", 4), ("pitch", "i8", 4)])
BLANK = 7
"""What the decoder's own memory holds before each batch, as luma and as chroma."""
_MALLOC, _FREE = ctypes.CFUNCTYPE(c_int, ctypes.POINTER(_P), c_size_t), ctypes.CFUNCTYPE(c_int, _P)
WIPE = 0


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
    """Decodes on the current GPU and stream, which must stay the same. It is never freed."""

    def __init__(self, api: ctypes.CDLL) -> None:
        self.api, self.handle, self.hardware = api, c_void_p(), False
        self.memory: dict[int, torch.Tensor] = {}
        self._callbacks = _MALLOC(self._malloc), _FREE(self._free)
        self._allocator = (_P * 2)(*[ctypes.cast(callback, _P) for callback in self._callbacks])
        self._regions: list[int | None] = []

    def start(self, backend: int) -> bool:
        """False if the GPU does not have this back end."""
        api, self.hardware = self.api, backend == HARDWARE
        allocator = self._allocator if WIPE is not None else None
        if api.nvjpegCreateEx(backend, allocator, None, _SMOOTH_CHROMA, byref(self.handle)):
            return False
        self._state, self._parsed = self._create(api.nvjpegJpegStateCreate), self._create(api.nvjpegJpegStreamCreate)
        return True

    def accepts(self, address: int, size: int) -> bool:
        refusal = c_int(1)
        if not self.api.nvjpegJpegStreamParseHeader(self.handle, address, size, self._parsed):
            self.api.nvjpegDecodeBatchedSupported(self.handle, self._parsed, byref(refusal))
        return not refusal.value

    def decode(self, files: NDArray[np.int64], outs: NDArray[np.int64], regions: NDArray[Any] | None = None) -> bool:
        """Queue the decoding of files to interleaved RGB. False if it cannot read one of them.

        Wait for the stream before the next call.

        Args:
            files: The address and the size of each.
            outs: The address and the pitch of each.
            regions: The top, left, height and width to write of each. Only the hardware can do that.
        """
        api, images = self.api, np.zeros(len(files), IMAGE)
        images["channel"][:, 0], images["pitch"][:, 0] = outs.T
        arrays = [*files.T.copy(), images]
        if regions is not None:
            self._regions += [self._create(api.nvjpegDecodeParamsCreate) for _ in files[len(self._regions) :]]
            for region, (top, left, height, width) in zip(self._regions, regions.tolist(), strict=False):
                api.nvjpegDecodeParamsSetROI(region, left, top, width, height)
            arrays.append(np.array(self._regions, np.int64))
        call = api.nvjpegDecodeBatched if regions is None else api.nvjpegDecodeBatchedEx
        pointers = [*[array.ctypes.data for array in arrays], torch.cuda.current_stream().cuda_stream]
        status = api.nvjpegDecodeBatchedInitialize(self.handle, self._state, len(files), 1, _INTERLEAVED_RGB)
        status = status or call(self.handle, self._state, *pointers)
        if status == _OUT_OF_MEMORY:
            raise torch.OutOfMemoryError("decode_image: nvJPEG is out of GPU memory. Free some, or decode on the CPU.")
        return not status

    def wipe(self) -> None:
        """Queue the blanking of its memory, after a batch."""
        for tensor in self.memory.values():
            if tensor.numel() > WIPE:
                tensor.fill_(BLANK)

    def _create(self, function: Any) -> int | None:
        created = c_void_p()
        if status := function(self.handle, byref(created)):
            raise RuntimeError(f"decode_image: {function.__name__} failed with status {status}.")
        return created.value

    def _malloc(self, address: Any, size: int) -> int:
        try:
            tensor = torch.full((max(size, 1),), BLANK, dtype=torch.uint8, device="cuda")
            torch.cuda.current_stream().synchronize()  # The hardware works beside the stream.
        except RuntimeError:
            return 1
        address[0] = tensor.data_ptr()
        self.memory[tensor.data_ptr()] = tensor
        return 0

    def _free(self, address: int) -> int:
        self.memory.pop(address, None)
        return 0
