"""Fetches and collates a torch dataset's batches, here or in a worker, and says how far that has come."""

import pickle
from contextlib import suppress
from dataclasses import dataclass
from time import perf_counter
from typing import Any, NamedTuple

import torch
from torch._utils import ExceptionWrapper
from torch.utils.data import IterDataPipe, MapDataPipe, _DatasetKind, graph_settings
from torch.utils.data.dataloader import _sharding_worker_init_fn

from torch_poc.core.collate import Allocator, heap
from torch_poc.core.errors import CheckpointError, Failure
from torch_poc.loader.digests import Trail
from torch_poc.loader.stateful import Tap, is_stateful
from torch_poc.loader.workers import Setup, collate_into
from torch_poc.runtime import generators
from torch_poc.runtime.devices import FORK_ADVICE
from torch_poc.runtime.staging import Writer
from torch_poc.runtime.worker import Job

BATCH, END, ERROR = "batch", "end", "error"
_LARGE_STATE_BYTES = 64 << 10


@dataclass(frozen=True)
class Recipe:
    dataset: Any
    iterable: bool
    batched: bool
    collate_fn: Any
    drop_last: bool
    constant: Any
    """What an iterable dataset is given in place of indices."""


class Reader:
    """One epoch of one copy of a dataset.

    Args:
        saved: An earlier reader's `state()`.
    """

    def __init__(self, recipe: Recipe, saved: dict[str, Any] | None = None) -> None:
        self.recipe = recipe
        self.count = 0 if saved is None else saved["base"]
        self.origin = generators.get_states() if recipe.iterable else None
        own = saved and saved["dataset"]
        self.trail = Trail()
        self.tap = Tap(recipe.dataset, own)
        self._collate = _Collate(recipe.collate_fn, recipe.batched)
        if own and not recipe.iterable:
            recipe.dataset.load_state_dict(own)
        if saved and recipe.iterable and (not own or saved["count"] > self.count):
            self._replay(saved)
        else:
            self._open()

    @classmethod
    def after(cls, recipe: Recipe, saved: dict[str, Any] | None, finished: bool) -> "Reader":
        """A reader at `saved`; or, if that epoch has `finished`, one for the next."""
        if saved is not None and finished and saved["dataset"]:
            cls(recipe, {**saved, "count": saved["base"]})
        return cls(recipe, None if finished else saved)

    def _open(self) -> None:
        recipe = self.recipe
        kind, source = (_DatasetKind.Iterable, self.tap) if recipe.iterable else (_DatasetKind.Map, recipe.dataset)
        self._fetcher = _DatasetKind.create_fetcher(kind, source, recipe.batched, self._collate, recipe.drop_last)

    def _replay(self, saved: dict[str, Any]) -> None:
        """Read a stream again, with the same random draws, from its start or from its last saved state."""
        self.origin = saved["origin"]
        with generators.preserved():
            generators.set_states(saved["origin"])
            self._open()
            while self.count < saved["count"]:
                with suppress(Exception):  # It was raised before the checkpoint.
                    self.fetch(self.recipe.constant)
        if not self.tap.stateful and not self.trail.agrees(saved["trail"]):
            raise CheckpointError(
                "the IterableDataset gives other samples than before the checkpoint, so resuming would lose or repeat "
                "some. It has changed, keeps state between epochs, or shares a random generator with the training "
                "step: give it a state_dict() and a load_state_dict(), or use a tp.Dataset."
            )

    def fetch(self, indices: Any, allocate: Allocator = heap) -> Any:
        self.count += 1
        watched = self.recipe.iterable and (self.count <= 8 or self.count % 32 == 0) and not self.tap.stateful
        self._collate.allocate, self._collate.trail = allocate, self.trail if watched else None
        try:
            return self._fetcher.fetch(indices)
        except StopIteration as error:
            if self.recipe.iterable:
                raise
            raise RuntimeError("the dataset raised StopIteration, which would end the epoch early.") from error
        except KeyboardInterrupt:
            self.count -= 1
            raise
        finally:
            self._collate.allocate = heap

    def state(self) -> dict[str, Any]:
        dataset = self.recipe.dataset
        own = self.tap.state() if self.recipe.iterable else dataset.state_dict() if is_stateful(dataset) else None
        base = 0 if self.recipe.iterable and not own else self.count
        return {**self.progress(), "base": base, "dataset": own, "origin": None if own else self.origin}

    def progress(self) -> dict[str, Any]:
        """What makes an earlier `state` of a stream, with the batches since to be read again, this one."""
        return {"count": self.count, "trail": self.trail.state()}

    def let_go(self) -> None:
        """Drop what `state` does not need, so that an abandoned generator is closed."""
        del self._fetcher
        if not is_stateful(self.tap.iterator):
            self.tap.iterator = None


class _Collate:
    def __init__(self, fn: Any, batched: bool) -> None:
        self.fn, self.batched = fn, batched
        self.allocate: Allocator = heap
        self.trail: Trail | None = None

    def __call__(self, samples: Any) -> Any:
        if self.trail is not None:
            for sample in (samples[0], samples[-1]) if self.batched else (samples,):
                self.trail.add(sample)
        return collate_into(self.fn, samples, self.allocate)


def seed_pipe(dataset: Any, seed: int | None) -> None:
    if seed is not None:
        graph_settings.apply_random_seed(dataset, torch.Generator().manual_seed(seed))


class Begin(NamedTuple):
    """The task that starts an epoch in a worker."""

    pipe_seed: int | None
    saved: dict[str, Any] | None
    """A `snapshot` to go on from."""
    finished: bool
    """Whether that was taken after the epoch before this one."""


class Note(NamedTuple):
    """What a worker says with each result. A part of its snapshot is None while it need not be sent again."""

    outcome: str
    reader: bytes | None
    progress: dict[str, Any] | None
    generators: bytes | None


class ReadBatches(Job):
    """What the workers of a torch dataset do."""

    def __init__(self, recipe: Recipe, setup: Setup, world_size: int, rank: int) -> None:
        self.recipe, self.setup, self.world = recipe, setup, (world_size, rank)
        self.worker = -1
        self.reader: Reader | None = None
        self.broken: ExceptionWrapper | None = None
        self._sent: tuple[Any, ...] | None = None
        self._next_state = 0.0

    def start(self, worker: int) -> None:
        self.worker = worker

    def run(self, task: Any, writer: Writer) -> tuple[Any, Any]:
        outcome, result = BATCH, None
        try:
            if isinstance(task, Begin):
                self._begin(task)
            elif self.broken is not None:
                outcome, result = ERROR, self.broken
            elif self.reader is not None:
                result = self.reader.fetch(task, writer)
        except StopIteration:
            outcome = END
        except Exception as error:
            outcome, result = ERROR, ExceptionWrapper(where=f"in DataLoader worker process {self.worker}")
            if "CUDA" in str(error) and ("fork" in str(error) or "initialization error" in str(error)):
                result.exc_msg += FORK_ADVICE
            if isinstance(task, Begin):
                self.broken = result
        return self._note(outcome, isinstance(task, Begin)), result

    def _begin(self, task: Begin) -> None:
        dataset, first = self.recipe.dataset, self.reader is None and self.broken is None
        seed_pipe(dataset, task.pipe_seed)
        if first:
            if isinstance(dataset, IterDataPipe | MapDataPipe):
                self.setup.enter(self.worker)
                _sharding_worker_init_fn(None, *self.world, self.worker)
            self.setup(self.worker)
        if self.reader is not None:
            self.broken = None
        self.reader = Reader.after(self.recipe, task.saved and task.saved["reader"], task.finished)
        if task.saved is not None:
            generators.set_states(task.saved["generators"])

    def _note(self, outcome: str, first: bool) -> Note:
        states, reader = generators.get_states(), self.reader
        changed, self._sent = first or states != self._sent, states
        due = reader is not None and reader.tap.stateful and (outcome == END or perf_counter() >= self._next_state)
        progress = reader.progress() if reader is not None and self.recipe.iterable else None
        state = self._reader_state(states) if first or due else None
        return Note(outcome, state, progress, pickle.dumps(states) if changed else None)

    def _reader_state(self, states: tuple[Any, ...]) -> bytes:
        start = perf_counter()
        try:
            state = self.reader and self.reader.state()
            data = pickle.dumps(state and {**state, "origin": state["origin"] or states})
        except Exception as error:  # That matters only to someone who asks for a checkpoint.
            data = pickle.dumps(Failure.of(error, f"in the dataset's state_dict, in worker {self.worker}"))
        # A large state is taken so rarely that it costs a twentieth of the time; a restore reads the rest again.
        if self.recipe.iterable and len(data) > _LARGE_STATE_BYTES:
            self._next_state = start + 20 * (perf_counter() - start)
        return data
