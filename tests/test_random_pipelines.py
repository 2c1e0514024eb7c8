"""Random pipelines against plain lists, across block sizes and checkpoints."""

import random

import pytest
from helpers import interleaved, plain

import torch_poc as tp
from torch_poc.testing import Raised, check_resume, outcomes

BAD = Raised(ValueError)


def each(fn, values):
    def call(x):
        try:
            return x if x is BAD else fn(x)
        except ValueError:
            return BAD

    return [call(x) for x in values]


def fragile(x):
    if x % 11 == 5:
        raise ValueError(x)
    return x + 1


def total(batch):
    return int(batch.sum())


def source(rng):
    n = rng.choice([0, 1, 2, 5, 9, 20])
    values = [rng.randrange(100) for _ in range(n)]
    return rng.choice(
        [
            (tp.range(3, 3 + 2 * n, 2), list(range(3, 3 + 2 * n, 2))),
            (tp.from_tensor_slices(values), values),
            (tp.from_sequence(values), values),
            (tp.from_tensors(n), [n]),
        ]
    )


def step_map(rng, ds, values, depth):
    fn = rng.choice([fragile, lambda x: (7 * x + 3) % 23])
    return ds.map(fn, rng.choice([None, None, 2])), each(fn, values)


def step_filter(rng, ds, values, depth):
    k = rng.randint(2, 4)
    return ds.filter(lambda x: x % k), [x for x in values if x is BAD or x % k]


def step_batch(rng, ds, values, depth):
    size, drop = rng.randint(1, 4), rng.random() < 0.5
    parts = [values[i : i + size] for i in range(0, len(values), size)]
    sums = [BAD if BAD in part else sum(part) for part in parts if len(part) == size or not drop]
    return ds.batch(size, drop).map(total), sums


def step_slice(rng, ds, values, depth):
    n = rng.choice([0, 1, 3, 8, 30])
    return (ds.take(n), values[:n]) if rng.random() < 0.5 else (ds.skip(n), values[n:])


def step_repeat(rng, ds, values, depth):
    if values and rng.random() < 0.3:
        return ds.repeat().take(17), (values * 17)[:17]
    count = rng.randint(0, 3)
    return ds.repeat(count), values * count


def step_prefetch(rng, ds, values, depth):
    return ds.prefetch(rng.choice([1, 3, tp.AUTOTUNE])), values


def step_ignore_errors(rng, ds, values, depth):
    # The filter stands between this and any batch, so that a failed batch is dropped whole.
    return ds.filter(lambda x: True).ignore_errors(False), [x for x in values if x is not BAD]


def step_interleave(rng, ds, values, depth):
    salt, cycle, block = rng.random(), rng.randint(1, 4), rng.randint(1, 3)

    def inner(x):
        return pipeline(random.Random(f"{salt} {x}"), depth + 1)

    expected = interleaved(values[:6], lambda x: inner(x)[1], cycle, block)
    return ds.take(6).interleave(lambda x: inner(x)[0], cycle, block), list(expected)


STEPS = [step_map, step_filter, step_batch, step_slice, step_repeat, step_prefetch, step_ignore_errors]


def pipeline(rng, depth=0):
    ds, values = source(rng)
    for _ in range(rng.randint(0, 5 - 2 * depth)):
        ds, values = rng.choice(STEPS + [step_interleave] * (2 - depth))(rng, ds, values, depth)
    return ds, values


@pytest.mark.parametrize("seed", range(150))
def test_a_pipeline_gives_what_plain_lists_give_and_resumes_anywhere(seed, random_blocks):
    expected = pipeline(random.Random(seed))[1]
    assert plain(outcomes(iter(pipeline(random.Random(seed))[0]))) == expected
    assert check_resume(pipeline(random.Random(seed))[0], limit=20) == expected[:20]


@pytest.mark.parametrize("seed", range(60))
def test_a_shuffled_pipeline_is_a_permutation_whatever_the_blocks(seed, request):
    def build():
        rng = random.Random(seed)
        ds, values = pipeline(rng, depth=1)
        ds = ds.shuffle(rng.choice([None, 1, 3, 8]), seed, True).repeat(2).shuffle(rng.choice([None, 2, 5]), 1, True)
        return ds, values * 2

    ds, values = build()
    stream = outcomes(iter(ds))
    assert sorted(stream, key=str) == sorted(values, key=str)
    request.getfixturevalue("random_blocks")
    assert check_resume(lambda: build()[0], limit=25) == stream[:25]
    assert check_resume(lambda: build()[0].skip(7), limit=3) == stream[7:10]
