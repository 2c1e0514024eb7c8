import random

import numpy as np
import pytest
import torch
from helpers import plain, text_of
from torch.utils.data import DataLoader, IterableDataset, RandomSampler, get_worker_info
from torch.utils.data.datapipes.iter import IterableWrapper
from torchdata import nodes

import torch_poc as tp
from torch_poc.testing import Raised, check_resume, outcomes

pytestmark = pytest.mark.filterwarnings("ignore:.*external state")


def own_share():
    info = get_worker_info()
    yield from range(10)[info.id :: info.num_workers] if info else range(10)


class Sharding(IterableDataset):
    def __iter__(self):
        return own_share()


def test_a_reused_array_is_copied(random_blocks):
    def rows(n):
        row = np.zeros(2)
        for i in range(n):
            row[:] = i
            yield {"x": row}

    assert plain(check_resume(tp.from_generator(rows, [9]))) == [{"x": [i, i]} for i in range(9)]


@pytest.mark.parametrize(
    "source",
    [Sharding, Sharding(), range(10), IterableWrapper(range(10)), lambda: nodes.IterableWrapper(range(10))],
    ids=["class", "IterableDataset", "range", "pipe", "node"],
)
def test_any_iterable_is_a_source_for_many_epochs(source):
    ds = tp.from_generator(source)
    assert list(ds) == list(ds) == list(range(10))
    assert list(tp.DataLoader(ds.map(abs), batch_size=None, num_workers=2)) == list(range(10))
    if not isinstance(source, IterableWrapper):  # A pipe allows one iterator at a time.
        assert check_resume(ds) == list(range(10))


def test_a_node_resumes_in_the_epoch_that_it_was_in():
    class Rotating(RandomSampler):
        def set_epoch(self, epoch):
            self.generator = torch.Generator().manual_seed(epoch)

    def build():
        return tp.from_generator(nodes.SamplerWrapper(Rotating(range(20))))

    ds, resumed = build(), iter(build())
    first, iterator = list(ds), iter(ds)
    head = outcomes(iterator, 5)
    resumed.load_state_dict(iterator.state_dict())
    assert (rest := list(iterator)) == list(resumed)
    assert head + rest != first


def test_two_passes_over_one_node_do_not_steal_from_each_other():
    ds = tp.from_generator(nodes.IterableWrapper(range(100)))
    with pytest.raises(RuntimeError, match="another pass has reset the node"):
        list(tp.zip(ds, ds))


def test_a_generator_that_raises_is_never_taken_for_one_that_ended(random_blocks):
    def broken():
        yield from range(3)
        raise KeyError("lost")

    assert check_resume(tp.from_generator(broken).ignore_errors()) == [0, 1, 2, Raised(KeyError)]
    with pytest.raises(KeyError) as caught:
        list(tp.from_generator(broken))
    assert "from_generator(generator=broken), at element 3" in text_of(caught.value)


def test_the_spec_is_checked_and_a_spent_iterator_refused():
    ds = tp.from_generator(lambda: [1, "a", 2], output_spec=tp.Spec((), int))
    assert (ds.element_spec, outcomes(iter(ds))) == (tp.Spec((), int), [1, Raised(TypeError), 2])
    with pytest.raises(TypeError, match="Give the function that makes it"):
        tp.from_generator(own_share())


def test_a_replay_that_comes_short_is_refused():
    values = list(range(9))
    first, second = (iter(tp.from_generator(lambda: values)) for _ in range(2))
    outcomes(first, 5)
    del values[2:]
    with pytest.raises(tp.CheckpointError, match="ends"):
        second.load_state_dict(first.state_dict())
        next(second)


@pytest.mark.parametrize(
    ("source", "advice"),
    [(Sharding(), "tp.DataLoader"), (own_share, "get_worker_info"), (lambda: [random.random()], "random_map")],
)
def test_a_source_that_differs_by_worker_is_refused_in_several(source, advice):
    with pytest.raises(RuntimeError, match=advice):
        list(DataLoader(tp.from_generator(source), batch_size=None, num_workers=2))


def test_one_worker_may_read_a_foreign_source():
    assert list(DataLoader(tp.from_generator(Sharding()), batch_size=None, num_workers=1)) == list(range(10))
