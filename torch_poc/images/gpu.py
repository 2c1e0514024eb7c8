"""Runs a batch's jobs on a GPU: nvJPEG and one kernel, on a side stream, while training goes on."""

import functools
import queue
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import starmap
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from torch_poc.core.block import Indices
from torch_poc.images import cpu
from torch_poc.images.recipe import WHOLE
from torch_poc.images.work import Work, copying_jobs, groups, interleaved_layout
from torch_poc.native import nvjpeg
from torch_poc.native.images import BASELINE, resample

LANES = 4
"""Batches in flight on a GPU. The hardware decoder is busy only while others are being read and parsed."""
BACKENDS = (nvjpeg.HARDWARE, nvjpeg.GPU_HYBRID)
_GROUP_BYTES = 192 << 20
"""The images that are decoded at once take this as RGB, and at most one image more."""
_ALIGNMENT = 16
# Where a file's data ends early, the hardware writes nothing and reports nothing: the rest of the image is whatever
# its memory held. That is kept blank, so such an image ends in one of these colours, and the CPU then judges it.
_BLANKS = np.array([(0, 135, 0), (nvjpeg.BLANK,) * 3])


class Lane:
    """A stream and a decoder. They outlive pipelines, since torch and nvJPEG cache their memory by them."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.stream = torch.cuda.Stream(device, priority=-1)

    @functools.cached_property
    def decoder(self) -> nvjpeg.Decoder | None:
        decoder = None if (api := nvjpeg.library()) is None else nvjpeg.Decoder(api)
        return decoder if decoder and any(map(decoder.start, BACKENDS)) else None

    def wait(self) -> None:
        self.stream.record_event(torch.cuda.Event(blocking=True)).synchronize()

    def run(self, work: Work, layout: NDArray[np.int64], threads: int) -> None:
        """Write the good images to device memory. Damage goes into `work.errors`."""
        table = work.recipe.table().to(self.device)
        left = np.zeros(len(work.files), bool)
        left[work.good()] = True
        if (decoder := self.decoder) is not None:
            baseline = np.flatnonzero(work.headers["kind"] == BASELINE)
            places = baseline[list(starmap(decoder.accepts, work.spans[baseline].tolist()))]
            left[self._decode(decoder, work, places, layout, table)] = False
        if left.any():
            self._upload(work, np.flatnonzero(left), layout, table, threads)

    def _decode(
        self, decoder: nvjpeg.Decoder, work: Work, places: Indices, layout: NDArray[np.int64], table: torch.Tensor
    ) -> list[int]:
        """Returns the places that nvJPEG could read."""
        (jobs, corners), sizes = work.jobs(layout), work.headers["size"]
        regions = np.hstack([corners, jobs["axes"]["size"]] if decoder.hardware else [0 * sizes, sizes])
        jobs["pitch"] = pitches = -(-3 * regions[:, 3] // _ALIGNMENT) * _ALIGNMENT
        jobs["source"] = (corners[:, 0] - regions[:, 0]) * pitches + 3 * (corners[:, 1] - regions[:, 1])
        nbytes, done = regions[:, 2] * pitches, []
        waiting = groups(places, 3 * sizes.prod(1), _GROUP_BYTES)
        while waiting:
            group = waiting.pop()
            # In few sizes, so that torch's allocator can use the same block again.
            memory = torch.empty(1 << int(nbytes[group].sum()).bit_length(), dtype=torch.uint8, device=self.device)
            own, starts = jobs[group], memory.data_ptr() + np.cumsum(nbytes[group]) - nbytes[group]
            own["source"] += starts
            outs = np.stack([starts, pitches[group]], 1)
            if decoder.decode(work.spans[group], outs, regions[group] if decoder.hardware else None):
                resample(own, table, work.recipe.cubic)
                last = starts - memory.data_ptr() + nbytes[group] - pitches[group] + 3 * regions[group, 3]
                done += group[self._complete(decoder, memory, last)].tolist()
            elif len(group) > 1:  # It does not say which file it stumbled on.
                waiting += np.array_split(group, 2)
            self.wait()
            del memory
        return done

    def _complete(self, decoder: nvjpeg.Decoder, memory: torch.Tensor, ends: Indices) -> Any:
        """Whether the hardware wrote the last pixel of each image, which lies before these places."""
        if not decoder.hardware or nvjpeg.WIPE is None:
            return np.ones(len(ends), bool)
        places = torch.from_numpy(ends[:, None] - [3, 2, 1]).pin_memory().to(self.device, non_blocking=True)
        pixels = memory[places].to("cpu", non_blocking=True)
        decoder.wipe()
        self.wait()
        return ~(pixels.numpy()[:, None] == _BLANKS).all(2).any(1)

    def _upload(
        self, work: Work, places: Indices, layout: NDArray[np.int64], table: torch.Tensor, threads: int
    ) -> None:
        """Crop and resize on the CPU, send uint8 across, and normalise here."""
        shapes = work.shapes
        nbytes = np.zeros(len(shapes), np.int64)
        nbytes[places] = 3 * shapes[places].prod(1)
        starts = np.cumsum(nbytes) - nbytes
        staged = torch.empty(int(nbytes.sum()), dtype=torch.uint8, device="cpu", pin_memory=True)
        cpu.run(work, places, interleaved_layout(staged.data_ptr() + starts, shapes), WHOLE.table(), threads)
        crops = staged.to(self.device, non_blocking=True)
        resample(copying_jobs(crops.data_ptr() + starts, shapes, layout)[places], table, False)


_idle: dict[torch.device, queue.LifoQueue[Lane]] = {}


@contextmanager
def lane(device: torch.device) -> Iterator[Lane]:
    """Borrow one of the device's lanes, and make its stream current. All its work is done afterwards."""
    if device not in _idle:
        fresh: queue.LifoQueue[Lane] = queue.LifoQueue()
        for _ in range(LANES):
            fresh.put(Lane(device))
        _idle.setdefault(device, fresh)
    borrowed = _idle[device].get()
    try:
        with torch.cuda.device(device), torch.cuda.stream(borrowed.stream):
            try:
                yield borrowed
            finally:
                borrowed.wait()
    finally:
        _idle[device].put(borrowed)
