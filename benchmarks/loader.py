"""tp.DataLoader beside torch's. Run `python benchmarks/loader.py [JOB...]`; by default all that the machine can run.

Each side gets its best of several worker counts. Workers are persistent, and a first epoch is not timed.
"""

import os
import statistics
import sys
import time
import warnings

import torch
from harness import drain, header, rate, report, show

import torch_poc as tp

warnings.filterwarnings("ignore", "This DataLoader will create")
CORES = len(os.sched_getaffinity(0))


class Samples(torch.utils.data.Dataset):
    """Cycles through samples that are in memory, so that only the loader's own work is timed."""

    def __init__(self, samples: list, count: int) -> None:
        self.samples, self.count = samples, count

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, i: int) -> object:
        return self.samples[i % len(self.samples)]


class Busy(Samples):
    def __getitem__(self, i: int) -> int:
        return sum(j * j for j in range(2000))


def consume(loader: torch.utils.data.DataLoader, gpu: bool) -> None:
    if gpu and not isinstance(loader, tp.DataLoader):
        for batch in loader:
            for leaf in batch.values() if isinstance(batch, dict) else batch:
                leaf.to("cuda", non_blocking=True)
    else:
        drain(loader)
    if gpu:
        torch.cuda.synchronize()


def measure(kind: type, data: Samples, batch: int, workers: int, gpu: bool, repeats: int, **options: object) -> float:
    if gpu:
        options |= {"device": "cuda"} if kind is tp.DataLoader else {"pin_memory": True}
    if gpu and not workers:
        data = Samples(data.samples, min(len(data), 200 * batch))
    loader = kind(data, batch, num_workers=workers, **{"persistent_workers": workers > 0, **options})
    return rate(len(data), lambda: consume(loader, gpu), repeats)


def compare(job, samples, batch, counts, workers, gpu=False, unit=1, kind=Samples, **options) -> float:  # fmt: skip
    """`counts` are the batches in an epoch for us and for torch, so that each takes a similar time."""
    sides = [
        {w: measure(loader, kind(samples, count * batch), batch, w, gpu, repeats, **options) / unit for w in workers}
        for loader, count, repeats in (
            (tp.DataLoader, counts[0], 3),
            (torch.utils.data.DataLoader, counts[1], 3 - 2 * gpu),
        )
    ]
    ours = ", ".join(f"{w}: {show(value)}" for w, value in sides[0].items())
    report(f"{job} (ours by workers: {ours})", max(sides[0].values()), {f"{w} workers": v for w, v in sides[1].items()})
    return max(sides[0].values())


def pictures(dtype: torch.dtype, shape: tuple = (3, 224, 224)) -> list:
    return [(torch.randint(0, 255, shape).to(dtype), i) for i in range(512)]


def link() -> float:
    """Bytes a second from page-locked memory to the GPU."""
    host = torch.empty(256 << 20, dtype=torch.uint8, pin_memory=True)
    return rate(host.nbytes, lambda: (host.to("cuda", non_blocking=True), torch.cuda.synchronize()), 5)


def gpu_images() -> None:
    for dtype, counts in ((torch.uint8, (800, 64)), (torch.float32, (250, 32))):
        samples = pictures(dtype)
        best = compare(f"3x224x224 {dtype}, batch 256", samples, 256, counts, (4, 8, CORES - 2), gpu=True)
        speed, limit = best * samples[0][0].nbytes, link()
        print(f"| ...in bytes | {speed / 1e9:.1f} GB/s | pinned link {limit / 1e9:.1f} GB/s | {speed / limit:.0%} |")


def gpu_dicts() -> None:
    samples = [{f"field{j}": torch.randn(256) for j in range(100)} for _ in range(64)]
    compare("batches of 100 tensors of 8 kB", samples, 8, (3000, 60), (0, CORES // 2 + 2, CORES - 2), gpu=True, unit=8)


def large() -> None:
    compare("110 kB samples, batch 64", pictures(torch.uint8, (3, 192, 192)), 64, (600, 150), (2,))


def small() -> None:
    tiny = [(torch.randn(4), i) for i in range(100)]
    compare("tiny samples, batch 32, two workers", tiny, 32, (2000, 500), (2,))
    compare("tiny samples, batch 32, no workers", tiny, 32, (5000, 5000), (0,))
    compare("tiny samples, batch 1, no workers", tiny, 1, (10_000, 10_000), (0,))
    compare("110 kB samples, no workers", pictures(torch.uint8, (3, 192, 192)), 64, (300, 300), (0,))
    compare("all Python work, two workers", [0], 32, (300, 300), (2,), kind=Busy)
    compare("epochs of 4 batches, new workers each", tiny, 32, (4, 4), (2,), persistent_workers=False)


def first() -> None:
    data = Samples(pictures(torch.uint8, (3, 192, 192)), 10_000)
    for workers in (0, 2):
        times = {tp.DataLoader: [], torch.utils.data.DataLoader: []}
        for _ in range(15):
            for kind, spent in times.items():
                start = time.perf_counter()
                iterator = iter(kind(data, 64, True, num_workers=workers))
                next(iterator)
                spent.append(time.perf_counter() - start)
                del iterator
        ours, theirs = (1e3 * statistics.median(spent) for spent in times.values())
        print(f"| first batch, {workers} workers | {ours:.2f} ms | {theirs:.2f} ms | {theirs / ours:.1f}x |")


if __name__ == "__main__":
    header()
    for job in (gpu_images, gpu_dicts, large, small, first):
        possible = torch.cuda.is_available() or not job.__name__.startswith("gpu")
        if job.__name__ in sys.argv[1:] or (len(sys.argv) == 1 and possible):
            job()
