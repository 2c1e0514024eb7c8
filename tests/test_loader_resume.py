"""tp.DataLoader's checkpoints over torch datasets."""

import io
import random

import numpy as np
import pytest
import torch
from helpers import plain
from loader_data import Counted, Items, Log, Stream, noisy
from torch.utils import data
from torch.utils.data.datapipes.iter import IterableWrapper

import torch_poc as tp
from torch_poc.runtime.generators import get_states, seed_all, set_states
from torch_poc.testing import outcomes, same


def stored(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


class Rewinding:
    """A sampler with a state, which rewinds itself and counts its epochs."""

    def __init__(self):
        self.place = self.round = 0

    def __iter__(self):
        while self.place < 7:
            self.place += 1
            yield (3 * self.place + self.round) % 7
        self.place, self.round = 0, self.round + 1

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


class Waiting:
    """A sampler with a state, which goes on from a loaded place at its next iteration, as torchdata's do."""

    place = start = 0

    def __iter__(self):
        start, self.start = self.start, 0
        for i in range(start, 7):
            self.place = i + 1
            yield i

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.start = state["place"]


SETUPS = {
    "shuffle": lambda: {"dataset": Items(7, noisy), "shuffle": True},
    "generator": lambda: {"dataset": Items(7, noisy), "shuffle": True, "generator": torch.Generator().manual_seed(3)},
    "weighted": lambda: {"dataset": Items(7, noisy), "sampler": data.WeightedRandomSampler(range(1, 8), 7)},
    "distributed": lambda: {"dataset": Items(14, noisy), "sampler": data.DistributedSampler(range(14), 2, 1)},
    "rewinding sampler": lambda: {"dataset": Items(7, noisy), "sampler": Rewinding()},
    "waiting sampler": lambda: {"dataset": Items(7, noisy), "sampler": Waiting()},
    "stream": lambda: {"dataset": Stream(3)},
    "stateful stream": lambda: {"dataset": Counted(5)},
    "pipe": lambda: {"dataset": IterableWrapper(range(7)).shuffle().sharding_filter().map(noisy)},
}


def train(loader, first_epoch, save):
    """An ordinary loop to the end of epoch 2, which calls `save` wherever a program might."""
    stream = []
    for epoch in range(first_epoch, 3):
        if hasattr(loader.sampler, "set_epoch"):
            loader.sampler.set_epoch(epoch)
        for batch in loader:
            stream.append((epoch, batch, torch.rand(1)))
            save(epoch, len(stream))
        save(epoch + 1, len(stream))
    return stream


@pytest.mark.parametrize("name", SETUPS)
@pytest.mark.parametrize("workers", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}], ids=str)
def test_resumes_exactly_after_every_batch_and_every_epoch(name, workers):
    def build():
        return tp.DataLoader(**SETUPS[name](), batch_size=3, **workers)

    seed_all(1 << 40)
    loader = build()
    saves = [(0, 0, loader.state_dict(), get_states())]
    stream = train(loader, 0, lambda epoch, done: saves.append((epoch, done, loader.state_dict(), get_states())))
    for epoch, done, state, generators in saves:
        if epoch < 2:
            resumed = build()
            resumed.load_state_dict(stored(state))
            set_states(generators)
            assert same(train(resumed, epoch, lambda *_: None), stream[done:]), (epoch, done)


@pytest.mark.parametrize("name", ["shuffle", "weighted", "stream", "rewinding sampler"])
def test_resumes_again_from_a_resumed_loader(name):
    def build():
        return tp.DataLoader(**SETUPS[name](), batch_size=2, num_workers=2, prefetch_factor=1)

    seed_all(1)
    expected, found = list(build()), []
    seed_all(1)
    loader = build()
    while (batch := next(iter(loader), None)) is not None:  # The iterator is dropped before the save.
        found.append(batch)
        state, loader = loader.state_dict(), build()
        loader.load_state_dict(stored(state))
    assert same(found, expected)


@pytest.mark.parametrize("workers", [0, 2])
def test_later_epochs_are_the_same_when_the_program_does_not_restore_its_generators(workers):
    torch.manual_seed(0)
    loader = tp.DataLoader(Items(20), 5, True, num_workers=workers)
    list(loader)
    next(iterator := iter(loader))
    state, expected = loader.state_dict(), plain([list(iterator), list(loader), list(loader)])
    torch.manual_seed(0)
    before = get_states()
    loader = tp.DataLoader(Items(20), 5, True, num_workers=workers)
    loader.load_state_dict(state)
    assert plain([list(loader), list(loader), list(loader)]) == expected
    assert get_states() == before


@pytest.mark.parametrize("workers", [0, 3])
@pytest.mark.parametrize("in_order", [True, False])
def test_any_worker_count_resumes_and_loads_no_sample_twice(tmp_path, workers, in_order):
    loader = tp.DataLoader(Items(50), 4, True, num_workers=2, in_order=in_order)
    iterator = iter(loader)
    seen = [i for _ in range(5) for i in next(iterator).tolist()]
    log = Log(tmp_path / "log")
    resumed = tp.DataLoader(Items(50, log), 4, True, num_workers=workers)
    resumed.load_state_dict(loader.state_dict())
    rest = torch.cat(list(resumed)).tolist()
    assert sorted(seen + rest) == list(range(50)) and log.read() == sorted(rest)
    assert not in_order or rest == torch.cat(list(iterator)).tolist()


def test_a_stream_with_a_state_is_not_read_again(tmp_path):
    loader = tp.DataLoader(Counted(6), 2, num_workers=2)
    iterator = iter(loader)
    assert plain([next(iterator) for _ in range(3)]) == [[1, 2], [101, 102], [3, 4]]
    resumed = tp.DataLoader(Counted(6, log := Log(tmp_path / "log")), 2, num_workers=2)
    resumed.load_state_dict(loader.state_dict())
    assert plain(list(resumed)) == [[103, 104], [5, 6], [105, 106], [107]]
    assert log.read() == [5, 6, 103, 104, 105, 106, 107]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_map_style_datasets_own_state_is_restored(workers):
    class Visits(Items):
        visits = 0

        def __getitem__(self, i):
            self.visits += 1
            return i, self.visits

        def state_dict(self):
            return {"visits": self.visits}

        def load_state_dict(self, state):
            self.visits = state["visits"]

    loader, resumed = (tp.DataLoader(Visits(9), 2, num_workers=workers) for _ in range(2))
    next(iterator := iter(loader))
    resumed.load_state_dict(loader.state_dict())
    assert plain(list(resumed)) == plain(list(iterator))


def test_ctrl_c_during_a_batch_loses_nothing():
    def interrupted(i):
        if i == 3:
            raise KeyboardInterrupt
        return i

    loader, resumed = tp.DataLoader(Items(6, interrupted), 2), tp.DataLoader(Items(6), 2)
    with pytest.raises(KeyboardInterrupt):
        list(loader)
    resumed.load_state_dict(loader.state_dict())
    assert plain(list(resumed)) == [[2, 3], [4, 5]]


def test_refusals():
    def saved(loader):
        next(iter(loader))
        return loader.state_dict()

    with pytest.raises(tp.CheckpointError, match=r"num_workers=2.*num_workers=1"):
        tp.DataLoader(Stream(5), num_workers=1).load_state_dict(saved(tp.DataLoader(Stream(5), num_workers=2)))
    with pytest.raises(tp.CheckpointError, match=r"batch_size=2.*batch_size=3"):
        tp.DataLoader(Items(9), 3).load_state_dict(saved(tp.DataLoader(Items(9), 2)))
    with pytest.raises(tp.CheckpointError, match="not a checkpoint"):
        tp.DataLoader(Items(9)).load_state_dict({})

    class Unrepeatable:
        def __iter__(self):
            return iter(random.SystemRandom().sample(range(1000), 1000))

    resumed = tp.DataLoader(Items(1000), 50, sampler=Unrepeatable())
    resumed.load_state_dict(saved(tp.DataLoader(Items(1000), 50, sampler=Unrepeatable())))
    with pytest.raises(tp.CheckpointError, match="other indices"):
        iter(resumed)


class Lazy(data.IterableDataset):
    """Like Hugging Face's streams: until its first sample, its state is still the last epoch's end."""

    def __init__(self, ballast=0):
        self.place, self.start, self.ballast = 0, 0, bytes(ballast)

    def __iter__(self):
        start, self.start = self.start, 0
        for i in range(start, 6):
            self.place = i + 1
            yield i

    def state_dict(self):
        return {"place": self.place, "ballast": self.ballast}

    def load_state_dict(self, state):
        self.start = state["place"]


@pytest.mark.parametrize(
    "options",
    [
        lambda: {"dataset": Lazy(), "num_workers": 3, "persistent_workers": True},
        lambda: {"dataset": Lazy(1 << 20), "num_workers": 2, "persistent_workers": True},
        lambda: {"dataset": Lazy()},
        lambda: {"dataset": Items(7), "sampler": Waiting()},
    ],
)
@pytest.mark.parametrize("taken", range(3))
def test_a_save_early_in_a_later_epoch_loses_nothing(options, taken):
    loader, resumed, again = (tp.DataLoader(**options(), batch_size=2) for _ in range(3))
    list(loader)
    outcomes(iterator := iter(loader), taken)
    resumed.load_state_dict(loader.state_dict())
    second = iter(resumed)
    again.load_state_dict(resumed.state_dict())
    assert plain(list(iterator)) == plain(list(second)) == plain(list(again)) != []


@pytest.mark.parametrize("form", [list, tuple, np.array, torch.tensor, lambda indices: [str(i) for i in indices]])
def test_a_sampler_that_cannot_be_replayed_is_refused_whatever_its_batches_are(form):
    class Own:
        def __init__(self):
            self.rng = random.Random(0)

        def __iter__(self):
            return (form(self.rng.sample(range(99), 4)) for _ in range(5))

    loader, resumed = (tp.DataLoader(Items(99, int), batch_sampler=Own()) for _ in range(2))
    list(loader)
    next(iter(loader))
    resumed.load_state_dict(loader.state_dict())
    for _ in range(2):
        with pytest.raises(tp.CheckpointError, match="other indices"):
            iter(resumed)


@pytest.mark.parametrize("workers", [{}, {"num_workers": 1, "persistent_workers": True}], ids=str)
def test_a_stream_that_cannot_be_replayed_is_refused(workers):
    class Own(data.IterableDataset):
        def __init__(self):
            self.rng = random.Random(0)

        def __iter__(self):
            return ({"source": "same", "id": i} for i in self.rng.sample(range(24), 24))

    loader, resumed = (tp.DataLoader(Own(), 4, **workers) for _ in range(2))
    list(loader)
    outcomes(iter(loader), 2)
    resumed.load_state_dict(loader.state_dict())
    with pytest.raises(tp.CheckpointError, match="other samples"):
        list(resumed)


def test_loaders_that_are_restored_together_keep_their_own_orders():
    def epochs(loaders):
        return plain([list(loader) for loader in loaders for _ in range(2)])

    loaders, resumed = ([tp.DataLoader(Items(20), 20, True) for _ in range(2)] for _ in range(2))
    epochs(loaders)
    for loader, new in zip(loaders, resumed, strict=True):
        new.load_state_dict(loader.state_dict())
    assert epochs(loaders) == epochs(resumed)


@pytest.mark.parametrize("workers", [{}, {"num_workers": 2, "persistent_workers": True}], ids=str)
@pytest.mark.parametrize("taken", [0, 1, 3, 9])
def test_a_hugging_face_stream_resumes_and_its_later_epochs_are_whole(workers, taken):
    import datasets

    def build():
        return tp.DataLoader(datasets.Dataset.from_dict({"x": range(24)}).to_iterable_dataset(2), 4, **workers)

    loader, resumed = build(), build()
    list(loader)
    outcomes(iterator := iter(loader), taken)
    resumed.load_state_dict(loader.state_dict())
    expected = plain([*iterator, *loader, *loader])
    assert plain([batch for _ in range(2 + (taken < 9)) for batch in resumed]) == expected
