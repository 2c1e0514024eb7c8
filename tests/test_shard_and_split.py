import pytest

import torch_poc as tp
from torch_poc.testing import check_resume

SOURCES = {
    "indexed": lambda: tp.range(200),
    "counted": lambda: tp.range(200).shuffle(16, 0, reshuffle_each_iteration=False),
    "uncounted": lambda: tp.range(20).interleave(lambda i: tp.range(10 * i, 10 * i + 10), 3),
    "reshuffled": lambda: tp.range(200).shuffle().map(abs, 2).filter(lambda x: True).prefetch(),
}


@pytest.mark.parametrize("source", SOURCES)
def test_parts_are_disjoint_complete_and_the_same_in_every_epoch(source, random_blocks):
    parts = SOURCES[source]().split([0.7, 0.2, 0.1, 0], seed=1)
    members = [sorted(part) for part in parts]
    assert sorted(x for part in members for x in part) == list(range(200))
    assert list(map(len, members)) == pytest.approx([140, 40, 20, 0], abs=15 * (source == "uncounted"))
    for _ in range(2):
        assert [sorted(part) for part in parts] == members
    assert sorted(parts[2].repeat(2)) == sorted(members[2] * 2)
    assert sorted(check_resume(parts[2])) == members[2] != sorted(SOURCES[source]().split([0.9, 0.1], seed=2)[1])


def test_an_indexed_part_computes_only_its_own_elements():
    calls = []
    part = tp.range(10**12).map(lambda x: calls.append(x) or x).split([1 - 1e-11, 1e-11])[1]
    assert list(part.shuffle(seed=0)) == calls
    assert len(calls) == len(part) == 10


def test_a_split_whose_parts_would_leak_is_refused():
    with pytest.raises(ValueError, match=r"shuffle.*would overlap"):
        tp.range(9).shuffle(seed=0).flat_map(tp.range).split([0.5, 0.5])
    with pytest.raises(ValueError, match=r"shuffle.*would overlap"):
        list(tp.range(9).flat_map(lambda n: tp.range(n).shuffle(seed=0)).split([0.5, 0.5])[0])
    with pytest.raises(ValueError, match="add up to 1"):
        tp.range(9).split([0.8, 0.1])


def test_shards_of_a_seeded_shuffle_are_disjoint_and_complete():
    shards = [list(tp.range(20).shuffle(seed=0).shard(3, i)) for i in range(3)]
    assert sorted(x for shard in shards for x in shard) == list(range(20))


def test_a_shard_of_an_order_without_a_seed_is_refused():
    noisy = tp.range(8).random_map(lambda x, rng: rng.random())
    assert len(list(noisy.batch(2).shard(2, 0))) == 2
    for ds in (tp.range(8).shuffle(), noisy.filter(lambda x: x < 0.5), tp.sample_from_datasets([tp.range(8)] * 2)):
        with pytest.raises(ValueError, match="has no seed"):
            ds.shard(2, 0)
    with pytest.raises(ValueError, match="has no seed"):
        list(tp.range(8).flat_map(lambda n: tp.range(n).shuffle()).shard(2, 0))
