"""Fetches and collates a torch dataset's batches, here or in a worker, and says how far that has come."""

import pickle
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch._utils import ExceptionWrapper
from torch.utils.data import IterDataPipe, MapDataPipe, _DatasetKind, graph_settings
from torch.utils.data.dataloader import _sharding_worker_init_fn

from torch_poc.core.collate import Allocator, heap
from torch_poc.core.errors import Failure
from torch_poc.loader.stateful import Tap, is_stateful
from torch_poc.loader.workers import Setup, collate_into
from torch_poc.runtime import generators
from torch_poc.runtime.devices import FORK_ADVICE
from torch_poc.runtime.staging import Writer
from torch_poc.runtime.worker import Job

BATCH, END, ERROR = "batch", "end", "error"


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
        self.count = 0 if saved is None else saved["count"]
        self.origin = generators.get_states() if recipe.iterable else None
        own = saved and saved["dataset"]
        self.tap = Tap(recipe.dataset, own)
        self._collate = _Collate(recipe.collate_fn)
        if saved and recipe.iterable and not own:
            self._replay(saved)
            return
        if own and not recipe.iterable:
            recipe.dataset.load_state_dict(own)
        self._open()

    @classmethod
    def after(cls, recipe: Recipe, saved: dict[str, Any] | None, finished: bool) -> "Reader":
        """A reader at `saved`; or, if that epoch has `finished`, one for the next."""
        if saved is not None and finished and saved["dataset"]:
            cls(recipe, saved)
        return cls(recipe, None if finished else saved)

    def _open(self) -> None:
        recipe = self.recipe
        kind, source = (_DatasetKind.Iterable, self.tap) if recipe.iterable else (_DatasetKind.Map, recipe.dataset)
        self._fetcher = _DatasetKind.create_fetcher(kind, source, recipe.batched, self._collate, recipe.drop_last)

    def _replay(self, saved: dict[str, Any]) -> None:
        """An iterable dataset with no state of its own can only be read again, with the same random draws."""
        self.origin = saved["origin"]
        with generators.preserved():
            generators.set_states(saved["origin"])
            self._open()
            for _ in range(self.count):
                with suppress(Exception):  # It was raised before the checkpoint.
                    self._fetcher.fetch(self.recipe.constant)

    def fetch(self, indices: Any, allocate: Allocator = heap) -> Any:
        self.count += 1
        self._collate.allocate = allocate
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
        return {"count": self.count, "dataset": own, "origin": None if own else self.origin}

    def let_go(self) -> None:
        """Drop what `state` does not need, so that an abandoned generator is closed."""
        del self._fetcher
        if not is_stateful(self.tap.iterator):
            self.tap.iterator = None


class _Collate:
    def __init__(self, fn: Any) -> None:
        self.fn = fn
        self.allocate: Allocator = heap

    def __call__(self, samples: Any) -> Any:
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


class ReadBatches(Job):
    """What the workers of a torch dataset do. Each note is an outcome, and the worker's pickled snapshot after it."""

    def __init__(self, recipe: Recipe, setup: Setup, world_size: int, rank: int) -> None:
        self.recipe, self.setup, self.world = recipe, setup, (world_size, rank)
        self.worker = -1
        self.reader: Reader | None = None
        self.broken: ExceptionWrapper | None = None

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
        return (outcome, self._snapshot()), result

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

    def _snapshot(self) -> bytes:
        try:
            return pickle.dumps({"reader": self.reader and self.reader.state(), "generators": generators.get_states()})
        except Exception as error:  # That matters only to someone who asks for a checkpoint.
            return pickle.dumps(Failure.of(error, f"in the dataset's state_dict, in worker {self.worker}"))
