"""What holds for every operator, and the small ones that have no file of their own."""

import errno
import gc
import logging
import tracemalloc
import weakref

import numpy as np
import pytest
import torch
from helpers import fails_on

import torch_poc as tp
from torch_poc.testing import Raised, check_resume, outcomes, same

pytestmark = pytest.mark.filterwarnings("ignore:.*external state")


def rows(n=7):
    return tp.range(n).map(lambda i: torch.arange(i % 4 + 1))


OPERATORS = {
    "from_generator": lambda ds: tp.from_generator(lambda: [[1], [2]]),
    "zip": lambda ds: tp.zip({"a": ds, "b": ds.shuffle(3, 0)}),
    "choose_from_datasets": lambda ds: tp.choose_from_datasets([ds, ds], tp.range(2).repeat()),
    "sample_from_datasets": lambda ds: tp.sample_from_datasets({"a": ds, "b": ds}, seed=0),
    "concatenate": lambda ds: ds.concatenate(ds),
    "flat_map": lambda ds: ds.flat_map(tp.from_tensor_slices),
    "interleave": lambda ds: ds.interleave(tp.from_tensor_slices, 2, num_parallel_calls=2),
    "take_while": lambda ds: ds.take_while(lambda x: len(x) < 4),
    "shard": lambda ds: ds.shard(2, 1),
    "split": lambda ds: ds.split([0.5, 0.5])[0],
    "enumerate": lambda ds: ds.enumerate(),
    "cache": lambda ds: ds.cache(),
    "scan": lambda ds: ds.scan(0, lambda total, x: (total + len(x), total)),
    "padded_batch": lambda ds: ds.padded_batch(2, [5], -1),
    "bucket_by_sequence_length": lambda ds: ds.bucket_by_sequence_length(len, [3, 5], [2, 2, 2], None, 0, True),
    "batch_by_size": lambda ds: ds.batch_by_size(len, 6, 4, group=2),
    "pack": lambda ds: ds.pack(5),
    "first_fit": lambda ds: ds.pack(5, "first_fit", buffer_size=3),
    "window": lambda ds: ds.window(3, 2),
    "unbatch": lambda ds: ds.unbatch(),
    "assert_cardinality": lambda ds: ds.assert_cardinality(len(ds)),
}


@pytest.mark.parametrize("name", OPERATORS)
def test_it_resumes_inside_interleave_and_travels_as_a_graph(name, random_blocks):
    assert check_resume(lambda: tp.range(3, 7).interleave(lambda n: OPERATORS[name](rows(n)), 2, 2), limit=25)
    graph = tp.to_graph(ds := OPERATORS[name](rows()))
    assert same(list(tp.from_graph(graph, trusted=True)), list(ds))


@pytest.mark.parametrize("name", OPERATORS)
def test_its_checkpoint_stays_small_and_its_restore_short(name):
    calls = []

    def build():
        source = tp.range(12_000).map(lambda i: calls.append(i) or [i] * (i % 3 + 1))
        return iter(OPERATORS[name](source))

    first, second = build(), build()
    outcomes(first, 4_000)
    calls.clear()
    second.load_state_dict(state := first.state_dict())
    assert len(state["state"]) < 600
    assert min(calls, default=2_000) > 100 or len(calls) < 100
    assert same(outcomes(second, 20), outcomes(first, 20))
    first.close()
    second.close()


def test_an_element_is_freed_without_the_garbage_collector():
    gc.disable()
    try:
        table = {"x": np.zeros((4, 9))}
        for ds in (tp.from_tensor_slices(table), tp.from_tensor_slices(table).batch(2)):
            first, *_ = [weakref.ref(element["x"]) for element in ds]
            assert first() is None
    finally:
        gc.enable()


def test_a_large_batch_is_never_overwritten_while_a_view_of_it_lives():
    table = np.repeat(np.arange(6, dtype=np.uint8)[:, None], 1 << 20, 1)
    kept = [batch[0, :2] for batch in tp.from_tensor_slices(table).repeat(20).batch(32, drop_last=True)]
    assert [view.tolist() for view in kept] == [[0, 0], [2, 2], [4, 4]]


def test_take_while_never_shows_its_predicate_what_follows_the_end():
    seen = []
    assert list(tp.range(10**9).take_while(lambda x: seen.append(x) or x < 500)) == list(range(500))
    assert seen == list(range(501))


@pytest.mark.parametrize(("expected", "count"), [(2, 2), (4, 3), (tp.INFINITE, 3)])
def test_a_false_cardinality_is_an_error_that_cannot_be_ignored(expected, count):
    ds = tp.range(3).filter(lambda x: True).assert_cardinality(expected)
    assert ds.cardinality() == expected
    assert check_resume(ds.ignore_errors()) == [*range(count), Raised(ValueError)]


def test_map_moves_its_input_first():
    ds = tp.from_tensor_slices(torch.zeros(3, 2)).map(lambda x: x.device.type, device="meta")
    assert check_resume(ds) == ["meta"] * 3


def test_ignore_errors_counts_each_drop_once_across_restores(random_blocks, caplog):
    def build():
        return iter(tp.range(200).map(fails_on(*range(0, 200, 5))).ignore_errors().shuffle(30, seed=0))

    found, iterator = [], build()
    with caplog.at_level(logging.WARNING, "torch_poc"):
        while part := outcomes(iterator, 23):
            found, state, iterator = found + part, iterator.state_dict(), build()
            iterator.load_state_dict(state)
    assert sorted(found) == [i for i in range(200) if i % 5]
    assert iterator.ignored == 40
    assert 10 <= len(caplog.records) < 20


def test_a_restore_is_refused_if_other_elements_are_damaged_but_not_after_a_passing_fault():
    def build(fn):
        return iter(tp.range(50).map(fn).ignore_errors(False).filter(lambda x: x % 2).shuffle(10, seed=0))

    next(first := build(fails_on(3)))
    with pytest.raises(tp.CheckpointError):
        build(fails_on(5)).load_state_dict(first.state_dict())
    outcomes(first := build(fails_on(20, error=lambda text: OSError(errno.EIO, text))), 3)
    (second := build(fails_on())).load_state_dict(first.state_dict())
    assert list(second) == list(build(fails_on()))[3:]


def test_a_restore_is_refused_if_an_inner_dataset_that_has_ended_was_another():
    def build(length):
        return iter(tp.range(40).interleave(lambda i: tp.range(length if i == 1 else 5), 2).shuffle(50, seed=0))

    next(first := build(5))
    with pytest.raises(tp.CheckpointError):
        (second := build(6)).load_state_dict(first.state_dict())
        list(second)


def test_a_passing_fault_in_opening_a_dataset_loses_nothing():
    faults = [OSError(errno.EIO, "once")]

    def inner(i):
        if i == 3 and faults:
            raise faults.pop()
        return tp.range(5 * i, 5 * i + 5)

    found = outcomes(iter(tp.range(8).interleave(inner, 2).shuffle(10, seed=0)))
    found.remove(Raised(OSError))
    assert sorted(found) == list(range(40))


def test_a_restore_through_a_filter_holds_little():
    def build():
        return iter(tp.range(3000).map(lambda i: bytes(50_000)).filter(len).map(len).shuffle(2000, seed=0))

    next(first := build())
    tracemalloc.start()
    try:
        build().load_state_dict(first.state_dict())
        assert tracemalloc.get_traced_memory()[1] < 50 << 20
    finally:
        tracemalloc.stop()


def test_a_pass_that_is_empty_by_chance_does_not_end_a_repeat():
    passes = iter([[1], [], [], [2], [], [3]])
    assert list(tp.from_generator(lambda: next(passes)).repeat().take(3)) == [1, 2, 3]


def test_drop_last_does_not_hide_errors(caplog):
    with pytest.raises(TypeError, match="must return"):
        list(tp.range(8).interleave(lambda i: 5, 4).batch(32, drop_last=True))
    assert len(list(tp.range(5).map(fails_on(4)).batch(2, drop_last=True))) == 2
    assert "bad 4" in caplog.text
