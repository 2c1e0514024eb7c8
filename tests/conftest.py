import random

import pytest
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter as TorchIterator

from torch_poc.core.cursor import Pacer


@pytest.fixture
def random_blocks(monkeypatch):
    """Blocks of seeded random sizes, in place of those that timing would choose."""
    sizes = random.Random(0)
    monkeypatch.setattr(Pacer, "size", property(lambda _: sizes.choice([1, 2, 3, 7, 64]), lambda *_: None), False)


@pytest.fixture(autouse=True)
def stop_torchs_workers(monkeypatch):
    """Left to the cycle collector, as after an exception, torch's iterator waits 5 s for each of its workers."""
    iterators, start = [], TorchIterator.__init__
    monkeypatch.setattr(TorchIterator, "__init__", lambda self, loader: start(self, loader) or iterators.append(self))
    yield
    for iterator in iterators:
        iterator._shutdown_workers()
