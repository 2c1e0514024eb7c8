import errno
import os
import pickle

import numpy as np
import pytest
import torch
from helpers import fails_on, plain

import torch_poc as tp
from torch_poc.testing import Raised, check_resume, outcomes, same


@pytest.fixture(params=["memory", "file"])
def place(request, tmp_path):
    return tmp_path / "new folder" / "cache" if request.param == "file" else None


def counting(calls, n=40):
    return tp.range(n).map(lambda i: calls.append(i) or {"x": torch.tensor([i]), "a": np.array([i]), "s": [str(i)]})


def test_a_whole_pass_is_kept_and_no_reader_can_change_it(place, random_blocks):
    ds = counting(calls := []).cache(place)
    expected = list(counting([]))
    for _ in range(3):
        for found, wanted in zip(ds, expected, strict=True):
            assert same(found, wanted)
            found["x"] += 1
            found["a"] += 1
            found["s"].clear()
        for batch in ds.batch(4):
            batch["s"][0].clear()
    assert plain(list(tp.DataLoader(ds, batch_size=None, num_workers=1))) == plain(expected)
    assert calls == list(range(40))


def test_an_unfinished_or_resumed_pass_is_not_kept(place):
    ds = counting(calls := []).cache(place)
    with iter(ds) as first, iter(ds) as second:
        outcomes(first, 3)
        second.load_state_dict(first.state_dict())
        assert len(list(second)) == 37
    assert len(list(ds.take(20))) == 20
    assert place is None or os.listdir(place.parent) == []
    calls.clear()
    assert len(list(ds)) == len(calls) == 40


def test_two_passes_at_once_leave_one_whole_cache(place):
    ds = tp.range(500).cache(place)
    assert list(tp.zip(ds, ds)) == [(i, i) for i in range(500)]
    assert list(ds) == list(range(500))
    assert place is None or os.listdir(place.parent) == ["cache"]


def test_the_stream_is_the_same_whether_or_not_the_cache_is_full(place, random_blocks):
    def build(place):
        inner = tp.range(4).shuffle()
        return tp.range(3).flat_map(lambda i: inner).map(fails_on(2)).shuffle(5).cache(place).repeat(2)

    stream = check_resume(lambda: build(None))
    assert stream[:12] == stream[12:]
    assert stream[:4] != stream[4:8]
    ds, elsewhere = build(place), iter(build(None))
    assert outcomes(iter(ds)) == stream
    outcomes(later := iter(ds), 5)
    elsewhere.load_state_dict(later.state_dict())
    assert outcomes(elsewhere) == stream[5:]


def test_a_passing_fault_is_not_kept(place):
    faults = [OSError(errno.EIO, "once")]

    def flaky(i):
        if i == 1 and faults:
            raise faults.pop()
        return i

    ds = tp.range(3).map(flaky).cache(place)
    assert [outcomes(iter(ds)) for _ in range(2)] == [[0, Raised(OSError), 2], [0, 1, 2]]


def test_a_pickled_dataset_does_not_carry_its_memory():
    ds = tp.range(50_000).cache()
    assert len(list(ds)) == 50_000
    assert len(pickle.dumps(ds)) < 5_000


def test_a_file_serves_a_new_pipeline_and_replaces_what_a_killed_run_left(tmp_path):
    (tmp_path / "c.partial").write_bytes(b"left over" * 1000)
    expected = plain(list(counting([]).cache(tmp_path / "c")))
    assert plain(list(counting(calls := []).cache(tmp_path / "c"))) == expected
    assert (calls, os.listdir(tmp_path)) == ([], ["c"])
    assert list(tp.range(0).cache(tmp_path / "e").repeat(2)) == list(tp.range(0).cache(tmp_path / "e")) == []


@pytest.mark.parametrize(
    ("change", "length", "message"),
    [
        (lambda data: data, 41, "another pipeline"),
        (lambda data: b"a user's own file" * 9, 40, "no cache file"),
        (lambda data: data[:-9], 40, "damaged"),
        (lambda data: data[:99] + bytes([data[99] ^ 1]) + data[100:], 40, "damaged"),
    ],
)
def test_a_file_that_is_not_this_cache_is_refused_and_left_alone(tmp_path, change, length, message):
    list(counting([]).cache(path := tmp_path / "c"))
    path.write_bytes(data := change(path.read_bytes()))
    with pytest.raises(tp.DataError, match=message):
        list(counting([], length).cache(path))
    assert path.read_bytes() == data
