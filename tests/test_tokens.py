import collections
import os
import tracemalloc

import numpy as np
import pytest
import torch
from helpers import plain, text_of

import torch_poc as tp
from torch_poc.testing import Raised, check_resume, outcomes, same


def write(path, tokens, dtype="uint16"):
    array = np.array(tokens, dtype)
    np.save(path, array) if path.suffix == ".npy" else array.tofile(path)
    return path


@pytest.mark.parametrize(
    ("name", "dtype", "given"),
    [("a.bin", "uint16", None), ("a.bin", "uint32", "uint32"), ("a.npy", "int32", None), ("a.npy", "uint8", None)],
)
@pytest.mark.parametrize("stride", [None, 2, 5])
def test_windows(tmp_path, name, dtype, given, stride):
    tokens = [np.iinfo(dtype).max - i for i in range(11)]
    ds = tp.read_tokens(write(tmp_path / name, tokens, dtype), 3, given, stride=stride)
    expected = torch.tensor(tokens).unfold(0, 3, stride or 3)
    assert same(check_resume(ds), list(expected))
    assert same(check_resume(ds.batch(2)), list(expected.split(2)))
    assert ds.element_spec == tp.Spec((3,), torch.int64)


def test_long_windows_and_short_files(tmp_path):
    tokens = np.random.default_rng(0).integers(0, 70_001, 100_003)
    path = write(tmp_path / "a.bin", tokens, "uint32")
    assert plain(list(tp.read_tokens(path, 50_001, "uint32").batch(2))) == [tokens[:-1].reshape(2, -1).tolist()]
    assert list(tp.read_tokens(path, 200_000, "uint32")) == list(tp.read_tokens(write(tmp_path / "b.bin", []), 1)) == []


def test_refusals(tmp_path):
    with pytest.raises(tp.DataError, match=r"a\.bin has 6 bytes"):
        tp.read_tokens(write(tmp_path / "a.bin", [1, 2, 3]), 1, "uint32")
    with pytest.raises(tp.DataError, match="integers"):
        tp.read_tokens(write(tmp_path / "b.npy", [1.5], "float32"), 1)
    with pytest.raises(tp.DataError, match="int32"):
        tp.read_tokens(write(tmp_path / "c.npy", [1], "int32"), 1, "uint16")
    os.truncate(write(tmp_path / "d.npy", range(100)), 200)
    with pytest.raises(tp.DataError, match=r"d\.npy"):
        tp.read_tokens(tmp_path / "d.npy", 1)
    with pytest.raises(ValueError, match="length"):
        tp.read_tokens(tmp_path / "a.bin", 0)


def test_a_file_that_shrinks_is_an_error_after_the_good_windows(tmp_path):
    path = write(tmp_path / "a.bin", range(8))
    iterator = iter(tp.read_tokens(path, 2))
    next(iterator)
    os.truncate(path, 10)
    assert next(iterator).tolist() == [2, 3]
    with pytest.raises(tp.DataError) as caught:
        next(iterator)
    assert "a.bin" in text_of(caught.value) and outcomes(iterator) == [Raised(tp.DataError)]


def main_job(folder, buffer=16, batch=4):
    files = tp.list_files(folder / "*.bin").shuffle(seed=0)
    return files.interleave(lambda path: tp.read_tokens(path, 2), 3, 2).shuffle(buffer, seed=0).batch(batch)


def test_the_main_job_gives_each_window_once_and_resumes(tmp_path):
    for i in range(5):
        write(tmp_path / f"{i}.bin", range(100 * i, 100 * i + 6 * i))
    windows = torch.cat(check_resume(lambda: main_job(tmp_path))).tolist()
    assert sorted(windows) == [[t, t + 1] for i in range(5) for t in range(100 * i, 100 * i + 6 * i, 2)] != windows


def test_a_batch_may_come_from_more_files_than_are_ever_open(tmp_path, monkeypatch):
    for module in ("descriptors", "tokens"):
        monkeypatch.setattr(f"torch_poc.formats.{module}.MOST_OPEN", 64)
    monkeypatch.setattr("torch_poc.formats.descriptors._opened", collections.deque())
    for i in range(300):
        write(tmp_path / f"{i}.bin", [i, i])
    before = len(os.listdir("/proc/self/fd"))
    iterator = iter(main_job(tmp_path, 300, 300))
    assert sorted(next(iterator)[:, 0].tolist()) == list(range(300))
    assert len(os.listdir("/proc/self/fd")) <= before + 70


def test_a_large_shuffle_is_small_in_memory_and_in_a_checkpoint(tmp_path):
    for i in range(8):
        with open(tmp_path / f"{i}.bin", "wb") as file:
            file.truncate(40_000 * 2048)
    ds = tp.list_files(tmp_path / "*.bin").interleave(lambda path: tp.read_tokens(path, 1024), 8, 4)
    tracemalloc.start()
    iterator = iter(ds.shuffle(100_000, seed=0).batch(32))
    outcomes(iterator, 3)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20 << 20 and len(iterator.state_dict()["state"]) < 2000
