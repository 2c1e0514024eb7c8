from functools import partial

import pytest
import torch
from helpers import ROOT, fails_on, interleaved, plain, run_python
from torch.utils.data import DataLoader, IterDataPipe
from torch.utils.data.datapipes.iter import IterableWrapper
from torch.utils.data.datapipes.map import SequenceWrapper

import torch_poc as tp
from torch_poc.datapipes import Interleaver, Poc
from torch_poc.testing import Raised, outcomes


def run(i):
    return range(10 * i, 10 * i + i % 4)


def shuffled(i):
    return tp.range(10 * i, 10 * i + 10).shuffle(seed=0)


BUILT = [shuffled(i) for i in range(5)]


def read(pipe, workers, **options):
    return plain(list(DataLoader(pipe, batch_size=None, num_workers=workers, **options)))


def test_only_importing_the_module_registers_names():
    script = """if True:
        import sys, torch_poc as tp
        pipe = tp.range(3).as_datapipe()
        print(hasattr(pipe, "interleave"), hasattr(pipe, "poc"), "torchdata" in sys.modules)
        import torch_poc.datapipes
        print(hasattr(pipe, "interleave"), hasattr(pipe, "poc"))"""
    assert run_python("-c", script, cwd=ROOT).split() == ["False"] * 3 + ["True"] * 2


@pytest.mark.parametrize("wrap", [list, iter, IterableWrapper, SequenceWrapper, tp.from_sequence])
@pytest.mark.parametrize(("cycle", "block"), [(1, 1), (3, 2), (20, 1)])
def test_interleaver_has_tf_datas_order(wrap, cycle, block):
    pipe = IterableWrapper(range(9)).interleave(lambda i: wrap(run(i)), cycle, block)
    assert isinstance(pipe, Interleaver) and isinstance(pipe, IterDataPipe)
    assert list(pipe) == list(pipe) == list(interleaved(range(9), run, cycle, block))


def test_wrong_arguments_are_refused():
    source = IterableWrapper([1])
    with pytest.raises(ValueError, match="cycle_length"):
        Interleaver(source, run, 0)
    with pytest.raises(ValueError, match="not a device"):
        source.poc("cpu", "cpu", "nowhere")
    with pytest.raises(TypeError, match="must return"):
        list(Interleaver(source, abs, 1))


def test_poc_marks_a_copy():
    tensors = [torch.zeros(2), torch.ones(2)]
    assert plain(list(IterableWrapper(tensors, deepcopy=False).poc("cpu", "cpu", "cpu"))) == [[666, 0], [666, 1]]
    assert plain(tensors) == [[0, 0], [1, 1]]


@pytest.mark.parametrize(
    ("pipe", "count"),
    [
        (Poc(IterableWrapper([1, 2]), "cpu", "cpu", "cpu"), 2),
        (Poc(IterableWrapper([1, 2]).filter(bool), "cpu", "cpu", "cpu"), tp.UNKNOWN),
        (Poc(tp.range(2).repeat().as_datapipe(), "cpu", "cpu", "cpu"), tp.INFINITE),
        (Interleaver(IterableWrapper([1, 2]), run, 2), tp.UNKNOWN),
        (Interleaver(IterableWrapper([]), run, 2), 0),
        (tp.range(5).batch(2).as_datapipe(), 3),
    ],
)
def test_lengths_are_true(pipe, count):
    assert pipe and pipe.cardinality() == count
    if count < 0:
        with pytest.raises(TypeError, match="len"):
            len(pipe)
    else:
        assert len(pipe) == len(list(pipe)) == count


@pytest.mark.parametrize("pipe", [Interleaver(IterableWrapper([0, 1]), shuffled, 2), shuffled(0).as_datapipe()])
def test_reset_repeats_the_pass_and_iter_starts_the_next(pipe):
    pipe.reset()
    first = list(iterator := iter(pipe))
    pipe.reset()
    assert list(iterator) == first
    assert sorted(second := list(pipe)) == sorted(first) and second != first
    with pytest.raises(RuntimeError, match="invalidated"):
        next(iterator)


def test_a_dataset_chains_with_torchs_pipes():
    pipe = tp.range(6).as_datapipe().map(partial(pow, 2)).zip(IterableWrapper("abcdef")).batch(4)
    assert len(pipe) == 2 and list(pipe) == [[(1, "a"), (2, "b"), (4, "c"), (8, "d")], [(16, "e"), (32, "f")]]
    assert outcomes(iter(tp.range(3).map(fails_on(1)).as_datapipe())) == [0, Raised(ValueError), 2]


@pytest.mark.parametrize("sharding_filter", [False, True])
@pytest.mark.parametrize("persistent", [False, True])
def test_workers_give_each_element_of_a_dataset_once(sharding_filter, persistent):
    dataset = tp.range(21).shuffle()
    twin = tp.from_graph(tp.to_graph(dataset))
    pipe = dataset.as_datapipe().map(abs)
    pipe = pipe.sharding_filter() if sharding_filter else pipe
    loader = DataLoader(pipe, batch_size=None, num_workers=2, persistent_workers=persistent)
    assert [list(loader), list(loader)] == [list(twin), list(twin)]


@pytest.mark.parametrize(
    "pipe",
    [
        IterableWrapper(range(5)).shuffle().sharding_filter().interleave(shuffled, 2),
        IterableWrapper(range(5)).shuffle().interleave(shuffled, 2).sharding_filter(),
        IterableWrapper(range(5)).sharding_filter().interleave(lambda i: BUILT[i].as_datapipe().map(abs), 2),
        tp.range(5).as_datapipe().interleave(shuffled, 2),
        tp.range(5).shuffle().as_datapipe().interleave(shuffled, 2).sharding_filter(),
    ],
)
def test_an_interleaver_is_sharded_as_any_pipe(pipe):
    first, second = read(pipe, 2), read(pipe, 2)
    assert sorted(first) == sorted(second) == list(range(50))
    assert [x for x in first if x < 10] != [x for x in second if x < 10]


def test_pipes_reach_a_spawned_worker():
    pipe = tp.range(4).map(lambda i: i + 1).as_datapipe().interleave(range, 1).poc("cpu", "cpu", "cpu")
    assert read(pipe, 1, multiprocessing_context="spawn") == [666] * 10
