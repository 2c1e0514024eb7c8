"""Every operator beside tf.data and Grain, on small and on large elements.

Run `python benchmarks/operators.py [--alone] [small] [large] [job ...]`; `--alone` leaves out the peers.

Each job is one operator between a source and `batch`, as in a real pipeline, so that no library is timed on handing
single elements to Python; jobs named "elements" time just that. A small element is an integer, or a sequence of up
to 64; a large one is a 150 kB image, or a sequence of up to 32,768. tf.data traces its functions into its graph, and
runs with and without `prefetch` and parallel calls; the best counts. Rates are output rows a second, over a fixed time.
"""

import itertools
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from harness import drain, header, report, show

import torch_poc as tp

SECONDS = 0.05
COUNT = 1 << 20
TOKENS = 2048


class Data:
    """A size of element, and what the jobs need to know of it."""

    def __init__(self, size: str) -> None:
        rng, self.small = np.random.default_rng(0), size == "small"
        self.batch = 256 if self.small else 32
        self.rows = np.arange(COUNT) if self.small else rng.integers(0, 255, (256, 224, 224, 3), np.uint8)
        self.longest = 64 if self.small else 32_768
        self.sequences = [
            rng.integers(0, 50_000, n) for n in rng.integers(1, self.longest, 4096 if self.small else 256)
        ]
        self.documents = [rng.integers(0, 50_000, n) for n in rng.integers(100, 500, 4096)]
        self.edges = [self.longest // 4, self.longest // 2]
        self.folder = tempfile.TemporaryDirectory()

    def generate(self) -> Iterable[Any]:
        return iter(range(COUNT)) if self.small else iter(self.rows)

    def key(self, x: Any) -> Any:
        return x if self.small else x[0, 0, 0]


def filled(ds: Any) -> Any:
    drain(ds.batch(32))
    return ds


def algebra(d: Data, D: Any, source: Any, sequences: Any) -> dict[str, Callable[..., Any]]:
    """The jobs that read the same in torch_poc and tf.data, whose module of sources is `D`."""
    b, part, traced = d.batch, source.take(50_000), D is not tp
    rows, key = source.repeat(), d.key
    one = D.from_tensors(d.rows[0])

    def inner(n: int) -> Callable[[Any], Any]:
        return lambda i: D.range(i, i + n) if d.small else one.repeat(n)

    return {
        "elements": lambda: rows,
        "from_tensor_slices": lambda: rows.batch(b),
        "map": lambda **calls: rows.map(lambda x: x + 1, **calls).batch(b),
        "filter": lambda: rows.filter(lambda x: key(x) % 2 == 0).batch(b),
        "map_filter": lambda **calls: rows.map(lambda x: x + 1, **calls).filter(lambda x: key(x) % 2 == 0).batch(b),
        "take_while": lambda: rows.take_while(lambda x: key(x) >= 0).batch(b),
        "scan": lambda: rows.scan(0, lambda count, x: (count + 1, x)).batch(b),
        "ignore_errors": lambda: rows.ignore_errors().batch(b),
        "shuffle": lambda: rows.shuffle(10_000 if d.small else 256, seed=0).batch(b),
        "take_skip": lambda: source.skip(10).take(200).repeat().batch(b),
        "shard": lambda: rows.shard(4, 1).batch(b),
        "enumerate": lambda: rows.enumerate().batch(b),
        "zip": lambda: D.zip(rows, rows).batch(b),
        "concatenate": lambda: source.concatenate(source).repeat().batch(b),
        "choose_from_datasets": lambda: D.choose_from_datasets([rows] * 4, D.range(4).repeat()).batch(b),
        "sample_from_datasets": lambda: D.sample_from_datasets([rows] * 4, [0.4, 0.3, 0.2, 0.1], seed=0).batch(b),
        "flat_map": lambda: D.range(COUNT).flat_map(inner(100)).batch(b),
        "interleave": lambda: D.range(COUNT).interleave(inner(1000), 8, 4).batch(b),
        "interleave_short": lambda: D.range(COUNT).interleave(inner(4), 8, 1).batch(b),
        "interleave_parallel": lambda: D.range(COUNT).interleave(inner(1000), 8, 4, num_parallel_calls=2).batch(b),
        "cache": lambda: filled(part.cache()).repeat().batch(b),
        "cache_file": lambda: filled(part.cache(tempfile.mkdtemp(dir=d.folder.name) + "/c")).repeat().batch(b),
        "unbatch": lambda: rows.batch(100 if d.small else 20).unbatch().batch(b),
        "padded_batch": lambda: sequences.padded_batch(b),
        "bucket_by_sequence_length": lambda: sequences.bucket_by_sequence_length(
            (lambda x: sys.modules["tensorflow"].shape(x)[0]) if traced else len, d.edges, [b] * 3
        ),
    }


def ours(d: Data) -> dict[str, Callable[..., Any]]:
    b, source = d.batch, tp.from_tensor_slices(d.rows)
    rows, sequences = source.repeat(), tp.from_tensor_slices(d.sequences).repeat()
    windows = rows.window(4, 2, drop_last=True)
    documents = tp.from_sequence(d.documents).repeat() if d.small else sequences
    return algebra(d, tp, source, sequences) | {
        "from_generator": lambda: tp.from_generator(d.generate).repeat().batch(b),
        "assert_cardinality": lambda: source.assert_cardinality(len(d.rows)).repeat().batch(b),
        "split": lambda: source.split([0.8, 0.2])[0].repeat().batch(b),
        "window": lambda: (windows if d.small else windows.map(np.stack)).batch(b // 4),
        "batch_by_size": lambda: sequences.batch_by_size(len, b * d.longest // 2, 8 * b),
        "pack": lambda: documents.pack(TOKENS).batch(8),
        "pack_first_fit": lambda: documents.pack(TOKENS, "first_fit", overlong="split").batch(8),
    }


def tf_data(d: Data) -> dict[str, Callable[..., Any]]:
    import tensorflow as tf

    tf.get_logger().setLevel("ERROR")
    b, D = d.batch, tf.data.Dataset
    source = D.from_tensor_slices(d.rows)
    sequences = D.from_generator(lambda: d.sequences, output_signature=tf.TensorSpec([None], tf.int64)).cache()
    drain(sequences.padded_batch(b))  # A full cache is its fastest source of unequal rows.
    signature = tf.TensorSpec(d.rows.shape[1:], d.rows.dtype)
    counted = tf.data.experimental.assert_cardinality(len(d.rows))
    return algebra(d, D, source, sequences.repeat()) | {
        "from_generator": lambda: D.from_generator(d.generate, output_signature=signature).repeat().batch(b),
        "assert_cardinality": lambda: source.apply(counted).repeat().batch(b),
        "window": lambda: source.repeat().window(4, 2, 1, True).flat_map(lambda w: w.batch(4)).batch(b // 4),
    }


def grain_jobs(d: Data) -> dict[str, Callable[..., Any]]:
    import grain
    from grain import experimental as more

    b, source, key = d.batch, grain.MapDataset.source(d.rows), d.key
    rows, options = source.repeat(), grain.ReadOptions(0, 0)  # Its guide: no threads for data that is in memory.

    def walk(ds: Any) -> Any:
        return ds.to_iter_dataset(options)

    def inners(n: int) -> Any:
        return grain.MapDataset.range(COUNT).map(lambda i: walk(source[i % 200 : i % 200 + 1].repeat(n)))

    sequences = grain.MapDataset.source(d.sequences).repeat()
    documents = walk(grain.MapDataset.source(d.documents).repeat() if d.small else sequences).map(lambda x: {"t": x})
    chunks = documents if d.small else more.FlatMapIterDataset(documents, Chunks())
    return {
        "elements": lambda: walk(rows),
        "from_tensor_slices": lambda: walk(rows.batch(b)),
        "map": lambda: walk(rows.map(lambda x: x + 1).batch(b)),
        "filter": lambda: walk(rows.filter(lambda x: key(x) % 2 == 0)).batch(b),
        "map_filter": lambda: walk(rows.map(lambda x: x + 1).filter(lambda x: key(x) % 2 == 0)).batch(b),
        "shuffle": lambda: walk(source.shuffle(0).repeat().batch(b)),
        "take_skip": lambda: walk(source[10:210].repeat().batch(b)),
        "shard": lambda: walk(source[1::4].repeat().batch(b)),
        "split": lambda: walk(source.shuffle(0)[: len(source) * 4 // 5].repeat().batch(b)),
        "enumerate": lambda: walk(rows.map_with_index(lambda i, x: (i, x)).batch(b)),
        "zip": lambda: walk(more.ZipMapDataset([source, source]).repeat().batch(b)),
        "concatenate": lambda: walk(grain.MapDataset.concatenate([source, source]).repeat().batch(b)),
        "sample_from_datasets": lambda: walk(grain.MapDataset.mix([rows] * 4, [0.4, 0.3, 0.2, 0.1]).batch(b)),
        "interleave": lambda: more.InterleaveIterDataset(inners(1000), cycle_length=8).batch(b),
        "unbatch": lambda: more.RebatchIterDataset(walk(rows.batch(100 if d.small else 20)), b),
        "pack": lambda: more.ConcatThenSplitIterDataset(documents, length_struct={"t": TOKENS}).batch(8),
        "pack_first_fit": lambda: more.FirstFitPackIterDataset(
            chunks, length_struct={"t": TOKENS}, num_packing_bins=128
        ).batch(8),
    }


class Chunks:
    """Cuts a document into pieces that fit a row, which Grain's first fit needs."""

    max_fan_out = 16

    def flat_map(self, x: dict[str, Any]) -> list[dict[str, Any]]:
        return [{"t": x["t"][i : i + TOKENS]} for i in range(0, len(x["t"]), TOKENS)]


def measure(job: str, ds: Any) -> float:
    """Rows a second, or tokens for pack: the median of three spells of `SECONDS`, after one to warm up."""
    iterator, rates = iter(ds), []
    next(iterator)
    for _ in range(4):
        count, start = 0, time.perf_counter()
        while (spent := time.perf_counter() - start) < SECONDS:
            if job == "elements":
                count += len(list(itertools.islice(iterator, 64)))
                continue
            batch = next(iterator)
            leaf = (
                next(iter(batch.values()))
                if isinstance(batch, dict)
                else batch[0]
                if isinstance(batch, tuple)
                else batch
            )
            count += leaf.shape[0]
        rates.append(count / spent * (TOKENS if job.startswith("pack") else 1))
    return statistics.median(rates[1:])


def best_of_tf(job: str, build: Callable[..., Any]) -> float:
    variants = [build(), build().prefetch(-1)]
    if job.startswith("map"):
        variants.append(build(num_parallel_calls=-1).prefetch(-1))
    return max(measure(job, ds) for ds in variants)


def main(words: list[str]) -> None:
    alone, sizes, ratios = "--alone" in words, ("small", "large"), []
    wanted = [word for word in words if word not in (*sizes, "--alone")]
    data = {size: Data(size) for size in [size for size in sizes if size in words] or sizes}
    rates: dict[tuple[str, str], dict[str, float]] = {}
    # TensorFlow goes last: once it has run, malloc maps fresh pages for each large array, which slows the others.
    libraries = [("ours", ours), ("Grain", grain_jobs), ("tf.data", tf_data)]
    for library, jobs in libraries[:1] if alone else libraries:
        for size, d in data.items():
            for job, build in jobs(d).items():
                if job in wanted or not wanted:
                    rate = best_of_tf(job, build) if library == "tf.data" else measure(job, build())
                    rates.setdefault((job, size), {})[library] = rate
    header()
    for (job, size), peers in rates.items():
        rate = peers.pop("ours")
        if peers:
            ratios.append(report(f"{job}, {size}", rate, peers))
        else:
            print(f"| {job}, {size} | {show(rate)} | | |")
    for d in data.values():
        d.folder.cleanup()
    if ratios:
        print(f"\nGeometric mean {statistics.geometric_mean(ratios):.1f}x; lowest {min(ratios):.1f}x")


if __name__ == "__main__":
    main(sys.argv[1:])
