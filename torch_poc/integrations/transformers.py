"""A Hugging Face `Trainer` that reads a pipeline through `tp.DataLoader`, and resumes it without a replay."""

import importlib
import os
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, get_last_checkpoint, has_length

from torch_poc.core.errors import CheckpointError
from torch_poc.dataset import Dataset
from torch_poc.dataset.ranks import gather_state
from torch_poc.iterator import policy, trainers
from torch_poc.loader import DataLoader

STATE_FILE = "torch_poc_state.pt"


class Trainer(transformers.Trainer):  # type: ignore[misc]
    """`transformers.Trainer`, whose `train_dataset` may be a distributed pipeline of samples, or a `tp.DataLoader`.

    Each checkpoint folder gets the position of every rank, and `resume_from_checkpoint` goes on from there.
    """

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._saver = _Saver()
        self._resumed_from: str | None = None
        self.add_callback(self._saver)

    def train(self, resume_from_checkpoint: Any = None, *arguments: Any, **options: Any) -> Any:
        folder = get_last_checkpoint(self.args.output_dir) if resume_from_checkpoint is True else resume_from_checkpoint
        self._resumed_from = folder if folder and not self.args.ignore_data_skip else None
        if hasattr(transformers.Trainer, "get_resumed_dataloader"):
            return super().train(resume_from_checkpoint, *arguments, **options)
        # Releases without that method, such as those for Python 3.10, would skip the batches seen a second time.
        module = importlib.import_module("transformers.trainer")
        skip = module.skip_first_batches
        vars(module)["skip_first_batches"] = lambda data, count: data if isinstance(data, _Feed) else skip(data, count)
        try:
            return super().train(resume_from_checkpoint, *arguments, **options)
        finally:
            vars(module)["skip_first_batches"] = skip

    def get_train_dataloader(self) -> Any:
        source, args = self.train_dataset, self.args
        if not isinstance(source, Dataset | DataLoader):
            return super().get_train_dataloader()
        loader = self._loader(source) if isinstance(source, Dataset) else source
        data = loader.dataset
        split = policy.is_split(data.node) if isinstance(data, Dataset) else trainers.has_split_sampler(loader)
        if args.world_size > 1 and not split:
            raise ValueError(
                'Trainer: each rank would train on every sample. End the pipeline with distribute("drop"), or give '
                "the loader of a torch dataset a DistributedSampler."
            )
        trainers.adopted.add(loader)
        if self._resumed_from is not None:
            if not os.path.exists(path := os.path.join(self._resumed_from, STATE_FILE)):
                raise CheckpointError(f"Trainer: {path} is missing. To start the data anew, set ignore_data_skip=True.")
            loader.load_state_dict(torch.load(path, weights_only=True))
        self._saver.loader = loader
        return _Feed(loader)

    def _loader(self, pipeline: Dataset[Any]) -> DataLoader[Any]:
        args = self.args
        return DataLoader(
            pipeline,
            self._train_batch_size,
            collate_fn=self._get_collator_with_removed_columns(self.data_collator, description="Training"),
            drop_last=args.dataloader_drop_last,
            num_workers=args.dataloader_num_workers,
            prefetch_factor=args.dataloader_prefetch_factor,
            persistent_workers=args.dataloader_persistent_workers,
            device=args.device if args.device.type == "cuda" else None,
        )

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        return dataloader if isinstance(dataloader, _Feed) else super().get_resumed_dataloader(dataloader, num_batches)


class _Saver(transformers.TrainerCallback):  # type: ignore[misc]
    loader: DataLoader[Any] | None = None

    def on_save(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        if self.loader is not None:
            whole = gather_state(self.loader)
            if args.should_save:
                folder = os.path.join(args.output_dir, f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}")
                torch.save(whole, os.path.join(folder, STATE_FILE))


class _Feed:
    """Goes on where the Trainer stopped reading.

    The Trainer works out from its step count how many batches are left of an epoch, which is wrong once the world
    size has changed. It then gets as many as it asks for, and only the numbers of its epochs shift.
    """

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.loader, self.dataset = loader, loader.dataset
        self._batches: Iterator[Any] | None = None

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        counted, dry = has_length(self.loader), 0
        while dry < 2:  # A pass that was resumed at its end is empty; two in a row mean an empty pipeline.
            self._batches, dry = self._batches or iter(self.loader), dry + 1
            for batch in self._batches:
                dry = 0
                yield batch
            self._batches = None
            if not (counted or dry):
                return
