"""The core jobs beside their peers. Run `python benchmarks/core.py [interleave] [functions] [tokens] [scale]`."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from harness import drain, header, rate, report
from torch.utils.data import DataLoader
from torch.utils.data.datapipes.iter import IterableWrapper

import torch_poc as tp

WINDOW = 1536  # 3 kB of uint16.


def tensorflow_rates(jobs: str) -> list[float]:
    """In a process of its own: once TensorFlow has run, malloc is several times slower for everything else."""
    code = f"import core; print(*core.{jobs})"
    output = subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parent, stderr=subprocess.DEVNULL)
    return [float(word) for word in output.split()]


def tf_interleave(inner: int, batch: int) -> Iterator[float]:
    import tensorflow as tf

    for calls, count in ((None, 10**6), (tf.data.AUTOTUNE, 10**5)):
        ds = tf.data.Dataset.range(count // inner)
        ds = ds.interleave(lambda i: tf.data.Dataset.range(i, i + inner), 8, 4, num_parallel_calls=calls)
        yield rate(count, lambda ds=ds.batch(batch).prefetch(tf.data.AUTOTUNE): drain(ds))


def interleave() -> None:
    for inner, batch in ((10_000, 256), (1_000, 256), (1_000, 32), (100, 256)):
        ds = tp.range(10**7 // inner).interleave(lambda i: tp.range(i, i + inner), 8, 4).batch(batch)
        peers = dict(zip(("tf.data", "parallel"), tensorflow_rates(f"tf_interleave({inner}, {batch})"), strict=True))
        report(f"range, interleave of ranges of {inner:,}, batch {batch}", rate(10**7, lambda: drain(ds)), peers)


def triple(x: int) -> int:
    return 3 * x


def even(x: int) -> bool:
    return x % 2 == 0


def functions() -> None:
    ours = tp.range(4_000_000).map(triple).filter(even).shuffle(10_000, seed=0).batch(256)
    pipe = IterableWrapper(range(200_000), deepcopy=False).map(triple).filter(even)
    pipe = pipe.shuffle(buffer_size=10_000).batch(256).collate()
    peers = {"DataPipes": rate(200_000, lambda: drain(pipe))}
    report("range, map, filter, shuffle, batch 256", rate(4_000_000, lambda: drain(ours)), peers)


def write_shards(folder: Path, shards: int, windows: int, length: int = WINDOW) -> list[str]:
    tokens = np.random.default_rng(0).integers(0, 50_000, windows * length, dtype=np.uint16)
    folder.mkdir()
    for i in range(shards):
        tokens.tofile(folder / f"{i:05}.bin")
    return sorted(map(str, folder.iterdir()))


def main_job(paths: list[str], batch: int = 32, buffer: int = 10_000, length: int = WINDOW) -> tp.Dataset:
    files = tp.list_files(paths).shuffle(seed=0)
    return files.interleave(lambda path: tp.read_tokens(path, length), 8, 4).shuffle(buffer, seed=0).batch(batch)


class Mapped(torch.utils.data.Dataset):
    """The usual memory-mapped token dataset."""

    def __init__(self, paths: list[str], length: int) -> None:
        self.shards = [np.asarray(np.memmap(path, np.uint16, "r")).reshape(-1, length) for path in paths]
        self.each = len(self.shards[0])

    def __len__(self) -> int:
        return self.each * len(self.shards)

    def __getitem__(self, i: int) -> torch.Tensor:
        return torch.from_numpy(self.shards[i // self.each][i % self.each].astype(np.int64))


def tf_tokens(folder: str, count: int, length: int, batch: int) -> Iterator[float]:
    import tensorflow as tf

    ds = tf.data.Dataset.list_files(f"{folder}/*")
    ds = ds.interleave(lambda path: tf.data.FixedLengthRecordDataset(path, 2 * length), 8, 4).shuffle(10_000)
    ds = ds.batch(batch).map(lambda x: tf.cast(tf.io.decode_raw(x, tf.uint16), tf.int64), tf.data.AUTOTUNE)
    yield rate(count, lambda: drain(ds.prefetch(tf.data.AUTOTUNE)))


def tokens() -> None:
    cases = (
        (32, 4096, WINDOW, 32),
        (32, 4096, WINDOW, 256),
        (512, 256, WINDOW, 32),
        (32, 8192, 128, 32),
        (16, 1024, 8192, 8),
    )
    for shards, windows, length, batch in cases:
        with tempfile.TemporaryDirectory() as folder:
            paths, count = write_shards(Path(folder, "s"), shards, windows, length), shards * windows
            peers = {}
            for workers in (0, 2):
                loader = DataLoader(
                    Mapped(paths, length), batch, True, num_workers=workers, persistent_workers=workers > 0
                )
                peers[f"DataLoader, {workers} workers,"] = rate(count, lambda loader=loader: drain(loader))
            (peers["tf.data"],) = tensorflow_rates(f"tf_tokens({folder + '/s'!r}, {count}, {length}, {batch})")
            ours = rate(count, lambda ds=main_job(paths, batch, length=length): drain(ds), 5)
            report(f"{shards} token shards, windows of {length}, batch {batch}", ours, peers)


def peak_memory(folder: str) -> None:
    drain(main_job([f"{folder}/*"]))
    print(next(line.split()[1] for line in Path("/proc/self/status").read_text().splitlines() if "VmHWM" in line))


def scale() -> None:
    with tempfile.TemporaryDirectory() as folder:
        print()
        for shards in (20, 200):
            paths = write_shards(Path(folder, str(shards)), shards, 4096)
            code = f"import core; core.peak_memory({f'{folder}/{shards}'!r})"
            peak = int(subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parent))
            print(f"Peak memory over {shards * 4096 * WINDOW * 2 / 1e9:.2f} GB of shards: {peak / 1024:.0f} MB")
        iterator = iter(main_job(paths, buffer=100_000))
        for step, _ in enumerate(iterator):
            if step in (1_000, 10_400, 19_750):  # Equally far into the first, fourth and seventh run of the shuffle.
                state, fresh = iterator.state_dict(), iter(main_job(paths, buffer=100_000))
                start = time.perf_counter()
                fresh.load_state_dict(state)
                next(fresh)
                spent = time.perf_counter() - start
                print(f"Batch {step:,} of 25,600: {len(state['state'])} bytes, restored in {spent * 1e3:.0f} ms")


if __name__ == "__main__":
    header()
    for job in (interleave, functions, tokens, scale):
        if job.__name__ in sys.argv[1:] or len(sys.argv) == 1:
            job()
