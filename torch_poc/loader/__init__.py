"""A drop-in for torch's DataLoader, on the engine's pool, staging and transfer."""

from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import Any, Literal, TypeVar

import torch
import torch.utils.data

from torch_poc.core.node import AUTOTUNE
from torch_poc.dataset import Dataset
from torch_poc.iterator import policy, resume, trainers
from torch_poc.loader.pipelines import PipelineEpochs
from torch_poc.loader.samples import SampleEpochs
from torch_poc.runtime import devices
from torch_poc.runtime.devices import DeviceLike
from torch_poc.runtime.placement import Placement, WorkerDevices
from torch_poc.runtime.staging import Shelf
from torch_poc.runtime.tuning import first_width

T = TypeVar("T")


class DataLoader(torch.utils.data.DataLoader[T]):
    """torch's DataLoader with its arguments and its batches, a faster way to the device, and exact resume.

    Given a `tp.Dataset`, its workers run the pipeline's functions, and the stream and its checkpoints are the same
    for any number of them.

    Args:
        num_workers: As in torch, or "auto" to have it tuned: while a `tp.Dataset` runs, and between the epochs
            of a torch dataset, whose random draws follow the number of workers.
        device: Where batches are delivered: each tensor, and each object with a `.to()`. With workers, a batch
            is copied while the step before it computes. "cuda" is this thread's current GPU.
        worker_devices: Devices that the workers take in turn, or a function from a worker's id to its device.
            Workers on a GPU are spawned, and may run any CUDA code; `tp.worker_device()` tells them where.

    Example:
        >>> list(tp.DataLoader([3, 1, 2], batch_size=2, device="cpu"))
        [tensor([3, 1]), tensor([2])]
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[list[Any]] | None = None,
        num_workers: int | Literal["auto"] = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        device: "DeviceLike | None" = None,
        worker_devices: "WorkerDevices | None" = None,
    ) -> None:
        self.tunes_workers = num_workers in ("auto", AUTOTUNE)
        num_workers = first_width() if num_workers == "auto" or self.tunes_workers else num_workers
        super().__init__(
            dataset,
            batch_size,
            shuffle,
            sampler,
            batch_sampler,
            num_workers,
            collate_fn,
            pin_memory,
            drop_last,
            timeout,
            worker_init_fn,
            multiprocessing_context,
            generator,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
            in_order=in_order,
        )
        if num_workers > 0 and self.prefetch_factor == 0:
            raise ValueError("prefetch_factor must be at least 1 with workers.")
        self.device: Any = device
        self._home = torch.cuda.current_device() if torch.cuda.is_initialized() else None
        self.worker_devices = worker_devices
        self._placement = None if worker_devices is None else Placement(worker_devices)
        if self._placement is not None:
            self._spawn_for(self._placement)
        self._epochs: PipelineEpochs | SampleEpochs | None = None

    def __setattr__(self, name: str, value: Any) -> None:
        parsed = devices.parse("DataLoader", value) if name == "device" and value is not None else value
        super().__setattr__(name, parsed)

    def _spawn_for(self, placement: Placement) -> None:
        if self.num_workers == 0:
            raise ValueError("worker_devices needs num_workers > 0. To deliver batches on a device, use device=.")
        if all(placement.device(worker).type == "cpu" for worker in range(self.num_workers)):
            return
        if self.multiprocessing_context is None:
            self.multiprocessing_context = "spawn"
        elif self.multiprocessing_context.get_start_method() == "fork":
            raise ValueError("worker_devices: a forked worker cannot use a GPU. Leave multiprocessing_context out.")

    def _runner(self) -> PipelineEpochs | SampleEpochs:
        if self._epochs is None:
            self._epochs = PipelineEpochs() if isinstance(self.dataset, Dataset) else SampleEpochs()
        return self._epochs

    def __iter__(self) -> Any:
        return self._runner().start(self)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch received from the latest iterator; once that has ended, the next epoch."""
        return self._runner().state_dict(self)

    def load_state_dict(self, state: Mapping[str, Any], changed: resume.Changed = "refuse") -> None:
        """Make the next `iter` go on from a saved position.

        Args:
            changed: For a `tp.Dataset`; see `tp.Iterator.load_state_dict`.

        Raises:
            CheckpointError: Here or in that `iter`, if going on would lose or repeat samples.
        """
        if isinstance(runner := self._runner(), PipelineEpochs):
            runner.load_state_dict(self, state, changed)
        elif changed == "refuse":
            runner.load_state_dict(self, state)
        else:
            raise ValueError(f"load_state_dict: changed={changed!r} is for a tp.Dataset with named sources.")

    @cached_property
    def _is_accelerate_prepared(self) -> bool:
        if isinstance(self.dataset, Dataset):
            return trainers.keeps_loader(self, policy.is_split(self.dataset.node))
        return trainers.keeps_loader(self, trainers.has_split_sampler(self))

    def close(self) -> None:
        """Stop the workers of every iterator, and free staging memory. A later `iter` starts anew."""
        self._runner().close()
        Shelf(self._runner().owner).clear()

    def __enter__(self) -> "DataLoader[T]":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_epochs": None}
