"""Notices the trainer that is calling. None of them tells a dataset what it does with the stream."""

import inspect
import math
import weakref
from typing import Any

from torch.utils.data import DistributedSampler, get_worker_info

from torch_poc.runtime import devices

adopted: "weakref.WeakSet[Any]" = weakref.WeakSet()
"""Loaders that stand in the place of a trainer's own, which would have called `set_epoch` before each pass."""


def caller(package: str, *classes: str) -> Any:
    """The nearest object on the call stack that is of one of a package's classes, or None."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if package in frame.f_globals.get("__name__", "").partition(".")[0]:
            # Not `isinstance`: Accelerate's loaders give the class of the one that they wrap as theirs.
            owner = frame.f_locals.get("self")
            if any(kind.__name__ in classes for kind in type(owner).__mro__):
                return owner
    return None


def refuse_second_split() -> None:
    """For a pipeline that is already cut down to this rank's part."""
    loaders = "DataLoaderDispatcher", "IterableDatasetShard", "SkipDataLoader"
    found = caller("accelerate", *loaders)
    found = getattr(get_worker_info(), "dataset", None) if found is None else found
    if (name := type(found).__name__) == "SkipDataLoader":
        raise RuntimeError(
            "skip_first_batches has put a loader of its own in this pipeline's place, which replays the stream and "
            "does not know the epoch. Resume with the tp.DataLoader's load_state_dict."
        )
    if name in loaders and type(found).__module__.startswith("accelerate"):
        raise RuntimeError(
            f"the pipeline gives this rank only its part, and Accelerate's {name} would split that again, losing "
            "samples. Use tp.DataLoader, which prepare() leaves alone, or torch_poc.integrations.transformers.Trainer; "
            "or end the pipeline with replicate() to leave the splitting to Accelerate."
        )


class Lightning:
    """The fetcher through which Lightning reads a loader. It alone knows how far training has come."""

    def __init__(self, fetcher: Any) -> None:
        self._fetcher = weakref.ref(fetcher)
        loop = self._fit_loop()
        self._progress = None if loop is None else loop.epoch_loop.batch_progress
        """Its count of training batches, which outlives the fetcher."""

    @classmethod
    def calling(cls) -> "Lightning | None":
        fetcher = caller("lightning", "_DataFetcher")
        return None if fetcher is None else cls(fetcher)

    @property
    def trains(self) -> bool:
        """Whether the loader gives the training data, and so is in its checkpoints."""
        return self._progress is not None

    @property
    def reads_ahead(self) -> int:
        """Where it knows no length, it reads a batch ahead, which a checkpoint must not count."""
        fetcher = self._fetcher()
        return getattr(fetcher, "prefetch_batches", 0) if fetcher is not None and fetcher.length is None else 0

    @property
    def held(self) -> int:
        """The batches that it has read ahead. When `fit` ends it forgets them first, and then drops the iterator."""
        fetcher = self._fetcher()
        return len(getattr(fetcher, "batches", ())) if fetcher is not None and fetcher.fetched else self.reads_ahead

    @property
    def is_done(self) -> bool:
        """Whether its epoch is over. It does not read a loader to its end if it knows the length."""
        fetcher = self._fetcher()
        if fetcher is None or fetcher.iterator is None:  # `fit` has returned.
            return self._progress is not None and bool(self._progress.is_last_batch)
        return bool(fetcher.done) and not self.held

    @staticmethod
    def is_saving() -> bool:
        return caller("lightning", "_CheckpointConnector") is not None

    def _fit_loop(self) -> Any:
        """None unless the loader gives the training data."""
        loop = caller("lightning", "_FitLoop")
        return loop if loop is not None and loop._data_fetcher is self._fetcher() else None

    @property
    def epoch(self) -> int:
        return 0 if (loop := self._fit_loop()) is None else int(loop.epoch_progress.current.processed)

    def withheld_state(self, loader: Any) -> Any:
        """From a checkpoint at the end of an epoch it loads no loader's state, and so would lose its seed and epoch."""
        if (loop := self._fit_loop()) is None or not loop.is_resuming:
            return None
        stateful = [other for other in loop._combined_loader.flattened if hasattr(other, "load_state_dict")]
        pairs = zip(stateful, loop._combined_loader_states_to_load, strict=False)
        return next((state for other, state in pairs if other is loader), None)

    def resume_at(self, count: int) -> None:
        """Make its own count of batches fit a loader that goes on after `count` of this world's."""
        if count or (loop := self._fit_loop()) is None:
            return
        progress = loop.epoch_loop.batch_progress
        if not progress.is_last_batch:  # Or it would end the epoch early, now that the batches are others.
            progress.current.increment_by(-progress.current.ready)
        elif progress.total.completed < progress.total.processed:
            # It goes on to the next epoch, but leaves that empty unless its count has reached the new length.
            progress.current.completed = math.inf
        elif loop.epoch_progress.current.processed == loop.epoch_progress.current.started:
            progress.reset_on_run()  # With max_steps it would count on from the last epoch, and stop after one batch.

    @property
    def ends_epoch_first(self) -> bool:
        """Whether it resumes at the validation after an epoch's last batch. It asks anew for the next epoch."""
        if (loop := self._fit_loop()) is None or not loop.is_resuming:
            return False
        batches, epochs = loop.epoch_loop.batch_progress, loop.epoch_progress.current
        trained = batches.is_last_batch and batches.total.completed == batches.total.processed
        return bool(trained and epochs.processed < epochs.started)


def has_split_sampler(loader: Any) -> bool:
    return isinstance(getattr(loader.batch_sampler, "sampler", loader.sampler), DistributedSampler)


def keeps_loader(loader: Any, split: bool) -> bool:
    """The answer to Accelerate's question whether `loader` is prepared, without which it builds one of its own."""
    if (accelerator := caller("accelerate", "Accelerator")) is None:
        raise AttributeError("_is_accelerate_prepared")
    if accelerator.num_processes > 1 and not split:
        raise RuntimeError(
            "accelerator.prepare would replace this tp.DataLoader with a loader of its own, in order to split the "
            "data. Split it first, with distribute() or a DistributedSampler, and prepare() keeps it. If every rank is "
            "to read everything, leave it out of prepare()."
        )
    if loader.device is None and accelerator.device_placement and accelerator.device.type != "cpu":
        loader.device = devices.parse("DataLoader", accelerator.device)
    adopted.add(loader)
    return True
