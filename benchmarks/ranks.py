"""One rank of worlds of 1 to 1,024 over 100,000 shards: its rate, its first batch and its restore.

python benchmarks/ranks.py [--shards N] [--folder PATH] [file] [element]
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from harness import drain, show

import torch_poc as tp

WORLDS = (1, 8, 64, 1024)
LENGTH, WINDOWS, BATCH, BUFFER = 128, 64, 32, 1000


def write_shards(folder: Path, count: int) -> None:
    """Links to a few files, so that the shards take little disk and all lie in the page cache."""
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(count):
        if not (path := folder / f"{number:06}.bin").exists():
            if number % 1000:
                path.hardlink_to(folder / f"{number - number % 1000:06}.bin")
            else:
                np.random.default_rng(number).integers(0, 50_000, LENGTH * WINDOWS, np.uint16).tofile(path)


def pipeline(folder: Path, by: str, world: int) -> tp.Dataset:
    files = tp.list_files(folder / "*.bin").shuffle(seed=0).repeat()
    windows = files.interleave(lambda path: tp.read_tokens(path, LENGTH), cycle_length=8).shuffle(BUFFER, seed=0)
    return windows.batch(BATCH).distribute("drop", by=by, rank=world - 1, world_size=world)


def timed(run: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return run(), time.perf_counter() - start


def started(ds: tp.Dataset, state: Any = None) -> Any:
    """An iterator that has given its first batch."""
    batches = iter(ds)
    if state is not None:
        batches.load_state_dict(state)
    next(batches)
    return batches


def measure(job: str, build: Callable[[int], Any], batches_for: Callable[[int], int]) -> None:
    """The worlds take turns, so that a drift in the machine's speed meets them all."""
    runs, times = {}, {world: [] for world in WORLDS}
    for world in WORLDS:
        ds, built = timed(lambda: build(world))
        runs[world] = ds, built, *timed(lambda: started(ds))
    for _ in range(5):
        for world, (_, _, batches, _) in runs.items():
            times[world].append(timed(lambda: drain(islice(batches, batches_for(world))))[1])
    rates = {world: BATCH * batches_for(world) / statistics.median(times[world]) for world in WORLDS}
    for world, (ds, built, batches, first) in runs.items():
        state = batches.state_dict()
        restore = timed(lambda: started(ds, state))[1]
        cells = job, world, show(rates[world]), f"{rates[world] / rates[1]:.3f}"
        print("|", " | ".join([*map(str, cells), *[f"{s:.3f} s" for s in (built, first, restore)]]), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="*", default=["file", "element"])
    parser.add_argument("--shards", type=int, default=100_000)
    parser.add_argument("--folder", type=Path, help="keep the shards here, for later runs")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = args.folder or Path(scratch)
        write_shards(folder, args.shards)
        print("| Split | World | A rank's windows | Of world 1 | Listing and building | First batch | Restore |")
        print("|---|---|---|---|---|---|---|")
        if "file" in args.jobs:
            measure('by="file"', lambda world: pipeline(folder, "file", world), lambda world: 2000)
        if "element" in args.jobs:
            measure('by="element"', lambda world: pipeline(folder, "element", world), lambda world: 2048 // world)


if __name__ == "__main__":
    main()
