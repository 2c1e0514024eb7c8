import collections
import itertools
import weakref

import numpy as np
import pytest
import torch

import torch_poc as tp
from torch_poc.ops import shuffle
from torch_poc.testing import check_resume, outcomes


def test_each_run_is_permuted_on_its_own():
    stream = check_resume(tp.range(50).shuffle(16, seed=0))
    assert [sorted(stream[i : i + 16]) for i in range(0, 50, 16)] == [
        list(range(50))[i : i + 16] for i in range(0, 50, 16)
    ]
    assert stream[:16] != list(range(16)) and stream[:16] != [x - 16 for x in stream[16:32]]


def test_orders_are_fixed_for_good():
    assert list(tp.range(10).shuffle(seed=0)) == [4, 9, 7, 0, 6, 5, 1, 2, 3, 8]
    assert list(tp.range(10).shuffle(4, seed=0)) == [0, 1, 2, 3, 4, 7, 6, 5, 9, 8]
    assert list(tp.range(10**12).shuffle(seed=0).take(2)) == [102145938824, 670395458518]


@pytest.mark.parametrize("size", [0, 1, 65_536, 65_537, 300_001])
def test_a_full_shuffle_is_a_permutation_with_no_trace_of_the_order(size):
    order = np.array(list(tp.range(size).shuffle(seed=1)), int)
    assert np.array_equal(np.sort(order), np.arange(size))
    if size > 1:
        assert abs(np.corrcoef(order, np.arange(size))[0, 1]) < 0.02
        assert abs(np.corrcoef(order[1:], order[:-1])[0, 1]) < 0.02


def test_all_orders_are_equally_likely():
    stream = list(tp.range(4).repeat(24_000).shuffle(4, seed=0))
    counts = collections.Counter(zip(*[iter(stream)] * 4, strict=True))
    assert (
        set(counts) == set(itertools.permutations(range(4)))
        and 850 < min(counts.values()) < max(counts.values()) < 1150
    )


def test_a_full_shuffle_calls_functions_only_for_what_is_read():
    calls = []
    taken = list(tp.range(10**12).map(lambda x: calls.append(x) or x).skip(5).shuffle(seed=0).take(3))
    assert calls == taken


@pytest.mark.parametrize("size", [None, 40])
def test_epochs_passes_and_seeds(size):
    def orders(seed, **options):
        ds = tp.range(40).shuffle(size, seed, **options).repeat(2)
        return [tuple(stream[i : i + 40]) for stream in (list(ds), list(ds)) for i in (0, 40)]

    assert orders(0) == orders(0) and len({*orders(0), *orders(1), *orders(None), *orders(None)}) == 16
    assert len(set(orders(0, reshuffle_each_iteration=False))) == 1
    torch.manual_seed(5)
    first = orders(None)
    torch.manual_seed(5)
    assert orders(None) == first


def test_take_and_skip_of_one_shuffle():
    with pytest.raises(ValueError, match="split"):
        tp.range(100).shuffle(seed=0).map(int).batch(2).skip(20)
    fixed = tp.range(100).shuffle(reshuffle_each_iteration=False)
    head, tail = fixed.take(20), fixed.skip(20)
    assert all(sorted([*head, *tail]) == list(range(100)) for _ in range(3))
    assert len(list(tp.range(9).shuffle().repeat(2).skip(3))) == 15


def test_it_holds_one_buffer_of_elements():
    alive = weakref.WeakSet()

    def make(i):
        alive.add(tensor := torch.empty(1 << 20, dtype=torch.uint8))
        return tensor

    assert max(len(alive) for _ in tp.range(500).map(make).shuffle(100, seed=0)) <= 115


def test_a_restore_reads_at_most_two_runs_again():
    calls = []
    iterator, resumed = (iter(tp.range(10**6).map(lambda x: calls.append(x) or x).shuffle(5000, seed=0)) for _ in "ab")
    outcomes(iterator, 204_000)
    calls.clear()
    resumed.load_state_dict(iterator.state_dict())
    assert len(calls) <= 10_000 and outcomes(resumed, 9) == outcomes(iterator, 9)


def test_limits(monkeypatch):
    with pytest.raises(ValueError, match="endless"):
        tp.range(2).repeat().shuffle()
    with pytest.raises(ValueError, match="buffer_size"):
        tp.range(2).shuffle(0)
    monkeypatch.setattr(shuffle, "MOST_BYTES", 1 << 20)
    with pytest.raises(MemoryError, match="buffer_size"):
        next(iter(tp.range(2).repeat().filter(bool).shuffle()))
