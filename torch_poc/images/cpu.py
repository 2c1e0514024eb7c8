"""Runs a batch's jobs on the CPU's threads."""

import numpy as np
import torch
from numpy.typing import NDArray

from torch_poc.core.block import Indices
from torch_poc.core.errors import DataError
from torch_poc.images import codecs
from torch_poc.images.system import spread
from torch_poc.images.work import Work, groups
from torch_poc.native.images import resample

_TASK_BYTES = 3 << 20
# libjpeg reduces an image only so far that the filter still halves it: more would show as blur and aliasing.
_LEAST_STEP = 2
# Below this, several of libjpeg's scales give the same width, by which simplejpeg is told the scale.
_LEAST_WIDTH = 64
# Colour is interpolated from the row of samples below.
_CONTEXT_ROWS = 2


def run(work: Work, places: Indices, layout: NDArray[np.int64], table: torch.Tensor, threads: int) -> None:
    """Write the images at `places` to host memory. Damage goes into `work.errors`."""
    headers, files = work.headers, work.files
    reducible = (headers["channels"] > 0) & (headers["size"][:, 1] >= _LEAST_WIDTH)
    halvings = np.log2(np.clip(abs(work.step).min(1) / _LEAST_STEP, 1, 8)).astype(np.int64)
    factors = 1 << (halvings * reducible)
    jobs, corners = work.jobs(layout, factors[:, None])
    heights, widths = -(-headers["size"].T // factors)
    needed = np.minimum(corners[:, 0] + jobs["axes"]["size"][:, 0] + _CONTEXT_ROWS, heights)
    heights = np.where(headers["height_at"] > 0, needed, heights)
    jobs["pitch"] = 3 * widths
    jobs["source"] = 3 * (corners[:, 0] * widths + corners[:, 1])
    nbytes = 3 * heights * widths
    facts = np.stack([headers["channels"], headers["height_at"], factors, heights, widths], 1)

    def decode(group: Indices) -> None:
        memory, own, start = np.empty(nbytes[group].sum(), np.uint8), jobs[group], 0
        own["source"] += memory.ctypes.data + np.cumsum(nbytes[group]) - nbytes[group]
        for i, (channels, height_at, factor, height, width) in zip(group.tolist(), facts[group].tolist(), strict=True):
            out = np.ndarray((height, width, 3), np.uint8, memory, start)
            start += out.size
            try:
                if channels:
                    codecs.decode_jpeg(files[i], height_at, factor, out)
                else:
                    codecs.decode_other(files[i], factor, out)
            except DataError as error:
                work.errors[i] = error
        resample(own, table, work.recipe.cubic)

    costs = nbytes + work.shapes.prod(1)
    spread(decode, groups(places, costs, min(_TASK_BYTES, int(costs[places].sum()) // threads)), "decode", threads)
