"""zip, concatenate, choose_from_datasets, sample_from_datasets, flat_map, and interleave on threads."""

import threading
from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch
from helpers import eventually, fails_on, plain

import torch_poc as tp
from torch_poc.testing import Raised, check_resume, outcomes

INT = tp.Spec((), torch.int64)


def test_zip_keeps_its_tree_and_ends_with_the_shortest(random_blocks):
    ds = tp.zip({"x": tp.range(9), "rest": (tp.from_tensor_slices(["a", "b", "c"]), tp.range(5).repeat())})
    assert ds.element_spec == {"x": INT, "rest": (tp.Spec((), str), INT)}
    assert check_resume(ds) == [{"x": i, "rest": (c, i)} for i, c in enumerate("abc")]
    assert plain(check_resume(ds.batch(2))) == [
        {"x": [0, 1], "rest": [["a", "b"], [0, 1]]},
        {"x": [2], "rest": [["c"], [2]]},
    ]


def test_zip_stays_aligned_through_a_shuffle_and_a_failure():
    ds = tp.zip(tp.range(50).map(fails_on(7)), tp.range(100, 200)).shuffle(seed=0).batch(8).ignore_errors(False)
    pairs = [pair for x, y in ds for pair in zip(x.tolist(), y.tolist(), strict=True)]
    assert pairs != sorted(pairs) == [(i, i + 100) for i in range(50) if i != 7]


def test_a_concatenation_of_indexed_sources_shuffles_by_index(random_blocks):
    ds = tp.range(10**12).map(lambda x: -x).concatenate(tp.range(10**12)).shuffle(seed=0).take(40)
    stream = check_resume(ds)
    assert len(set(stream)) == 40
    assert 8 < sum(x < 0 for x in stream) < 32
    small = tp.range(3).concatenate(tp.range(0)).concatenate(tp.from_sequence([3, 4]))
    assert sorted(small.shuffle(seed=1)) == [0, 1, 2, 3, 4]


def test_combined_specs_may_differ_only_in_shapes():
    a, b = tp.from_tensors(torch.zeros(2, 3)), tp.from_tensors(torch.zeros(4, 3))
    for ds in (a.concatenate(b), tp.sample_from_datasets([a, b]), tp.choose_from_datasets([a, b], tp.range(2))):
        assert ds.element_spec == tp.Spec((None, 3), torch.float32)
    assert a.concatenate(b.map(abs)).element_spec is None
    with pytest.raises(TypeError, match="concatenate: the datasets differ"):
        a.concatenate(tp.range(3))
    with pytest.raises(TypeError, match=r"expected a tp\.Dataset, not list"):
        a.concatenate([1])


def test_a_bad_choice_is_an_error_at_its_position(random_blocks):
    ds = tp.choose_from_datasets([tp.range(5), tp.range(10, 15)], tp.from_sequence([1, 2, 0, -1, 0.5, torch.tensor(1)]))
    assert check_resume(ds) == [10, Raised(ValueError), 0, Raised(ValueError), Raised(TypeError), 11]


def test_sampling_follows_the_weights_and_never_reads_a_source_of_weight_zero():
    never = tp.range(9).map(fails_on(*range(9)))
    sources = {name: tp.from_tensors(name).repeat() for name in "abc"} | {"d": never}
    ds = tp.sample_from_datasets(sources, {"a": 6, "b": 3, "c": 1, "d": 0}, seed=0)
    assert ds.cardinality() == tp.INFINITE
    counts = Counter(islice(ds, 20_000))
    assert [counts[name] / 20_000 for name in "abc"] == pytest.approx([0.6, 0.3, 0.1], abs=0.015)


@pytest.mark.parametrize("stop", [False, True])
def test_sampling_is_the_same_for_any_blocks_skips_and_order_of_names(stop, request):
    def build(order="abc"):
        sources = {"a": tp.range(6), "b": tp.range(100, 130).filter(lambda x: x % 3), "c": tp.range(200, 212)}
        return tp.sample_from_datasets({name: sources[name] for name in order}, None, 3, stop)

    stream = list(build())
    assert [x for x in stream if x < 100] == list(range(6))
    assert len(stream) < 38 if stop else len(stream) == 38
    request.getfixturevalue("random_blocks")
    assert check_resume(build) == list(build("cab")) == stream
    assert [list(build().skip(n)) for n in range(40)] == [stream[n:] for n in range(40)]


def test_sampling_draws_anew_each_epoch_and_skips_without_calling_functions():
    calls = []
    sources = [tp.range(i, i + 500).map(lambda x: calls.append(x) or x).repeat() for i in (0, 1000)]
    ds, fixed = (tp.sample_from_datasets(sources, seed=0, rerandomize_each_iteration=b).take(50) for b in (True, False))
    assert list(ds) != list(ds)
    assert (stream := list(fixed)) == list(fixed)
    calls.clear()
    assert list(fixed.shard(5, 2)) == stream[2::5] == calls


@pytest.mark.parametrize("weights", [[1], [1, -1], [0, 0], [1, np.nan], [1, np.inf], {"a": 1, "c": 1}])
def test_bad_weights_are_refused(weights):
    with pytest.raises(ValueError, match="weight"):
        tp.sample_from_datasets({"a": tp.range(2), "b": tp.range(2)}, weights)


def test_flat_map_names_itself_in_errors():
    with pytest.raises(TypeError, match=r"flat_map: map_func \S+ must return a tp\.Dataset"):
        list(tp.range(2).flat_map(lambda x: [x]))


def test_threads_open_and_read_the_slots_at_the_same_time():
    opening, reading = threading.Barrier(3, timeout=10), threading.Barrier(3, timeout=10)

    def inner(i):
        opening.wait()
        return tp.range(10 * i, 10 * i + 2).map(lambda x: (x % 10 or reading.wait(), x)[1])

    assert list(tp.range(3).interleave(inner, 3, num_parallel_calls=3)) == [0, 10, 20, 1, 11, 21]


def test_checkpoints_pass_between_threaded_and_plain_interleaves():
    def build(calls):
        return tp.range(20).map(fails_on(4)).interleave(lambda i: tp.range(i, 2 * i).map(fails_on(9)), 3, 2, calls)

    stream = outcomes(iter(build(None)))
    for saved_with, resumed_with in ((2, None), (None, 3)):
        first, second = iter(build(saved_with)), iter(build(resumed_with))
        head = outcomes(first, 70)
        second.load_state_dict(first.state_dict())
        assert head + outcomes(second) == stream
        first.close()


def test_closing_a_threaded_interleave_ends_its_threads_and_generators():
    running = set()

    def count(i):
        running.add(i)
        try:
            yield from range(10**9)
        finally:
            running.remove(i)

    with iter(tp.range(99).interleave(lambda i: tp.from_generator(count, [i]), 4, num_parallel_calls=2)) as iterator:
        assert outcomes(iterator, 5) == [0, 0, 0, 0, 1]
        assert running
    assert eventually(lambda: not running and not any("interleave" in t.name for t in threading.enumerate()))
