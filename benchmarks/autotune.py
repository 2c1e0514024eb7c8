"""AUTOTUNE beside the best of a sweep. Run `python benchmarks/autotune.py [threads|processes|loader] [WORKLOAD...]`.

Every setting runs for a second after a short warm-up; the tuned one after three seconds of tuning.
"""

import hashlib
import itertools
import sys
import time
import warnings

import torch
from harness import header, report

import torch_poc as tp

warnings.filterwarnings("ignore", "This DataLoader will create")
DATA, IMAGE = bytes(1 << 20), torch.zeros(3, 224, 224, dtype=torch.uint8)


def storage(i: int) -> int:
    time.sleep(0.005)
    return i


def python(i: int) -> int:
    return sum(j * j for j in range(3000))


def native(i: int) -> int:
    return hashlib.sha256(DATA).digest()[0]


def copying(i: int) -> torch.Tensor:
    return IMAGE.clone()


def cheap(i: int) -> int:
    return i + 1


class Calls(torch.utils.data.Dataset):
    def __init__(self, fn: object, count: int) -> None:
        self.fn, self.count = fn, count

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, i: int) -> object:
        return self.fn(i)


def batches(face: str, fn: object, width: int) -> object:
    """Endless batches of 8; a width of 0 is no parallelism."""
    if face != "loader":
        return iter(tp.range(10**12).map(fn, width or None, executor=face).batch(8))
    count = {storage: 512, python: 2048, native: 512, copying: 8192, cheap: 16384}[fn]
    loader = tp.DataLoader(Calls(fn, count), 8, num_workers=width, persistent_workers=width != 0)
    return itertools.chain.from_iterable(itertools.repeat(loader))


def speed(iterator: object, warm_up: float) -> float:
    for seconds in (warm_up, 1.0):
        start, count = time.perf_counter(), 0
        while (spent := time.perf_counter() - start) < seconds:
            count += len(next(iterator))
    return count / spent


if __name__ == "__main__":
    header()
    faces = [face for face in ("threads", "processes", "loader") if face in sys.argv] or [
        "threads",
        "processes",
        "loader",
    ]
    everything = (storage, python, native, copying, cheap)
    for face, fn in itertools.product(faces, [fn for fn in everything if fn.__name__ in sys.argv] or everything):
        widths = (0, 1, 2, 4) if fn is not storage else (16, 64, 128) if face == "threads" else (16, 32, 64)
        sweep = {f"{width}:": speed(batches(face, fn, width), 0.3) for width in widths}
        report(f"{face}, {fn.__name__}", speed(batches(face, fn, tp.AUTOTUNE), 3.0), sweep)
