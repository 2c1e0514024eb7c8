"""Draws an epoch's indices, and draws them again after a restore."""

import copy
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch.utils.data import BatchSampler

from torch_poc.core.errors import CheckpointError
from torch_poc.loader.digests import checksum
from torch_poc.loader.stateful import Tap
from torch_poc.runtime import generators

DONE = object()


class Chance:
    """All that a loader's seeds and samplers draw from: the global generators, their own, and their epochs."""

    def __init__(self, loader: Any) -> None:
        self.samplers = [loader.sampler, loader.batch_sampler]
        for sampler in self.samplers:  # Grows as it goes, down wrappers of any depth.
            if (inner := getattr(sampler, "sampler", None)) is not None and not any(inner is s for s in self.samplers):
                self.samplers.append(inner)
        self._counting = [loader.dataset, *self.samplers]
        found = [getattr(holder, "generator", None) for holder in (loader, *self.samplers)]
        self.generators = [generator for generator in found if isinstance(generator, torch.Generator)]

    def get(self) -> dict[str, Any]:
        epochs = [getattr(holder, "epoch", None) for holder in self._counting]
        return {
            "global": generators.get_states(),
            "own": [generator.get_state() for generator in self.generators],
            "epochs": [epoch if isinstance(epoch, int) else None for epoch in epochs],
        }

    def set_own(self, saved: dict[str, Any], rewind: bool = True) -> None:
        """Without `rewind`, an epoch that the program has already set further on stays."""
        for generator, state in zip(self.generators, saved["own"], strict=True):
            generator.set_state(state.cpu())
        for holder, epoch in zip(self._counting, saved["epochs"], strict=True):
            if epoch is not None and hasattr(holder, "set_epoch") and (rewind or epoch > getattr(holder, "epoch", 0)):
                holder.set_epoch(epoch)

    def count_on(self, finished: dict[str, Any], dataset_too: bool) -> None:
        """Move on to the next epoch whatever still has the number that it had in a finished one."""
        for holder, epoch in list(zip(self._counting, finished["epochs"], strict=True))[not dataset_too :]:
            if epoch is not None and hasattr(holder, "set_epoch") and holder.epoch == epoch:
                holder.set_epoch(epoch + 1)

    def set(self, saved: dict[str, Any]) -> None:
        generators.set_states(saved["global"])
        self.set_own(saved)


class StandIn:
    """The global generators as a checkpoint saved them, for a program that resumes without restoring them.

    Its later epochs then still get the unbroken run's orders, and not the first epochs' once more. It stands in
    only for the loader's own draws, and only until the program reseeds.
    """

    def __init__(self, states: tuple[Any, ...]) -> None:
        self.states = states
        self.seed = torch.initial_seed()

    @staticmethod
    def of(states: tuple[Any, ...]) -> "StandIn":
        """Loaders that were saved together, and are restored together, share one, as they shared the real ones."""
        stand_in = _stand_ins.get(key := hash(states))
        if stand_in is None or stand_in.states != states:  # One that has been drawn from is an earlier restore's.
            stand_in = _stand_ins[key] = StandIn(states)
        return stand_in

    @contextmanager
    def drawing(self) -> Iterator[None]:
        with generators.preserved():
            generators.set_states(self.states)
            yield
            self.states = generators.get_states()


_stand_ins: "weakref.WeakValueDictionary[int, StandIn]" = weakref.WeakValueDictionary()


class Indices:
    """An epoch's index batches, counted and checksummed as they are drawn."""

    def __init__(self, loader: Any, chance: Chance, stand_in: StandIn | None, saved: dict[str, Any] | None) -> None:
        self.chance, self.stand_in = chance, stand_in
        self.source = source = loader._index_sampler
        # torch's BatchSampler would hide a stateful sampler, and its iterator.
        self._batcher = copy.copy(source) if type(source) is BatchSampler else None
        self.tap = Tap(source.sampler if self._batcher is not None else source, saved and saved["sampler"])
        if self._batcher is not None:
            self._batcher.sampler = self.tap
        self.drawn = self.checksum = 0
        self.first: dict[str, Any] | None = None
        """The generators at the first draw, where most samplers make their order."""
        self.iterator: Iterator[Any] = iter(())

    def open(self) -> None:
        self.iterator = iter(self.tap if self._batcher is None else self._batcher)

    def finish(self) -> None:
        """Leave a stateful sampler as the saved, finished epoch left it."""
        if self.tap.state() is not None:
            iter(self.tap)

    def draw(self) -> Any:
        """The next indices, or `DONE`."""
        if self.first is None:
            with self.stand_in.drawing() if self.stand_in else nullcontext():
                self.first = self.chance.get()
                indices = next(self.iterator, DONE)
        else:
            indices = next(self.iterator, DONE)
        if indices is not DONE:
            self.drawn += 1
            self.checksum = checksum(indices, self.checksum)
        return indices

    def state(self, pending: dict[int, Any]) -> dict[str, Any]:
        """`pending` are the batches, by number, that were drawn and not yet delivered."""
        own = copy.deepcopy(self.tap.state())
        kept = {number: _plain(indices) if own else None for number, indices in pending.items()}
        return {"sampler": own, "drawn": self.drawn, "checksum": self.checksum, "first": self.first, "pending": kept}

    def resume(self, saved: dict[str, Any], same_rank: bool) -> dict[int, Any]:
        """Come to the saved place, and return the batches that were pending there."""
        pending: dict[int, Any] = dict(saved["pending"])
        if saved["sampler"] is not None:
            if pending and not same_rank:
                raise CheckpointError("the checkpoint holds another rank's indices. Save tp.gather_state(loader).")
            if self.tap.iterator is None and saved["first"] is not None:  # A BatchSampler opens it only when asked.
                self._batcher.sampler = iter(self.tap)  # type: ignore[union-attr]
            self.drawn, self.checksum, self.first = saved["drawn"], saved["checksum"], saved["first"]
            return pending
        if saved["first"] is None:
            return pending
        self.first = saved["first"]
        self.chance.set(saved["first"])
        for number in range(saved["drawn"]):
            indices = self.draw()
            if number in pending:
                pending[number] = indices
        if self.drawn != saved["drawn"] or (same_rank and self.checksum != saved["checksum"]):
            raise CheckpointError(
                "the sampler gives other indices than before the checkpoint, so resuming would lose or repeat samples. "
                "It has changed, or draws from a generator that the loader cannot restore: give it a torch.Generator "
                "as its `generator`, or a state_dict() and a load_state_dict()."
            )
        return pending


def _plain(indices: Any) -> Any:
    """NumPy's integers would not pass `torch.load(weights_only=True)`."""
    if type(indices) is list:
        return [_plain(index) for index in indices]
    return indices.item() if hasattr(indices, "item") and getattr(indices, "ndim", 1) == 0 else indices
