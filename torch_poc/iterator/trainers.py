"""Notices the trainer that is calling. None of them tells a dataset what it does with the stream."""

import inspect
import weakref
from typing import Any

from torch.utils.data import get_worker_info

from torch_poc.runtime import devices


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
    found = caller("accelerate", *loaders) or getattr(get_worker_info(), "dataset", None)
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

    @classmethod
    def calling(cls) -> "Lightning | None":
        fetcher = caller("lightning", "_DataFetcher")
        return None if fetcher is None else cls(fetcher)

    @property
    def held(self) -> int:
        """Where it knows no length, it reads a batch ahead, which a checkpoint must not count."""
        return len(getattr(self._fetcher(), "batches", ()))

    @property
    def is_done(self) -> bool:
        """Whether its epoch is over. It does not read a loader to its end if it knows the length."""
        fetcher = self._fetcher()
        return fetcher is not None and bool(fetcher.done) and not self.held

    @staticmethod
    def is_saving() -> bool:
        return caller("lightning", "_CheckpointConnector") is not None

    @staticmethod
    def resume_at(count: int) -> None:
        """Its own count of batches would end the epoch early after the world size or the batch size has changed."""
        if count == 0 and (loop := caller("lightning", "_FitLoop")) is not None:
            loop.epoch_loop.batch_progress.current.reset()


def keeps_loader(loader: Any, split: bool) -> bool:
    """The answer to Accelerate's question whether `loader` is prepared, without which it builds one of its own."""
    if (accelerator := caller("accelerate", "Accelerator")) is None:
        return False
    if accelerator.num_processes > 1 and not split:
        raise RuntimeError(
            "accelerator.prepare would replace this tp.DataLoader with a loader of its own, in order to split the "
            "data. Split it first, with distribute() or a DistributedSampler, and prepare() keeps it. If every rank is "
            "to read everything, leave it out of prepare()."
        )
    if loader.device is None and accelerator.device_placement and accelerator.device.type != "cpu":
        loader.device = devices.parse("DataLoader", accelerator.device)
    return True
