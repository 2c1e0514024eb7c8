"""What each rank runs in the tests of trainers: `trainer_jobs.py JOB FOLDER`."""

import json
import os
import re
import sys
from pathlib import Path

import accelerate
import lightning
import pytest
import torch
import transformers
from helpers import ROOT
from lightning.pytorch.callbacks import ModelCheckpoint
from rank_data import Stream, everyone

import torch_poc as tp
from torch_poc.integrations.transformers import Trainer

WORLD, SAMPLES, EPOCHS = int(os.environ.get("WORLD_SIZE", 1)), 24, 3
STEPS = SAMPLES // 4
"""Of an epoch on two ranks."""


def pipeline(by):
    """By element it has a length. By file it has none, and exchanges flags."""
    if by != "file":
        return (
            tp.range(SAMPLES).shuffle(seed=0 if by == "seeded" else None).map(lambda i: {"ids": i}).distribute("drop")
        )
    records = tp.range(4).shuffle().interleave(lambda i: tp.range(6 * i, 6 * i + 6), 2).shuffle(5)
    return records.map(lambda i: {"ids": i}).distribute("drop", by="file")


class Records(Stream):
    def __iter__(self):
        return ({"ids": i} for i in super().__iter__())


def torch_loader(sampled):
    samples = [{"ids": i} for i in range(SAMPLES)]
    if sampled:
        return tp.DataLoader(samples, 2, sampler=torch.utils.data.DistributedSampler(samples))
    return tp.DataLoader(samples, 2, shuffle=True, num_workers=1)  # Lightning puts a DistributedSampler in.


def flat(steps):
    """All ranks' samples, step by step."""
    return [i for step in zip(*everyone(steps), strict=True) for batch in step for i in batch]


def check_epochs(seen):
    epochs = [seen[i : i + SAMPLES] for i in range(0, len(seen), SAMPLES)]
    assert [sorted(epoch) for epoch in epochs] == [list(range(SAMPLES))] * EPOCHS
    assert len(set(map(tuple, epochs))) == EPOCHS


class Module(lightning.LightningModule):
    def __init__(self, by):
        super().__init__()
        self.by, self.seen, self.layer = by, [], torch.nn.Linear(1, 1)

    def train_dataloader(self):
        if self.by in ("samples", "stream"):
            return torch_loader(False) if self.by == "samples" else tp.DataLoader(Records(SAMPLES), 2, num_workers=1)
        return tp.DataLoader(pipeline(self.by), 2, num_workers=int(self.by == "element"))

    def training_step(self, batch):
        self.seen.append(batch["ids"].tolist())
        return self.layer(batch["ids"][:, None] / 10).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def with_lightning(by, folder, resume=None, **options):
    callbacks = [
        ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1),
        ModelCheckpoint(folder, "{epoch}", save_top_k=-1),
    ]
    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary"], False)
    saving = {"enable_checkpointing": False} if resume or options else {"callbacks": callbacks}
    trainer = lightning.Trainer(accelerator="cpu", devices=WORLD, max_epochs=EPOCHS, **quiet, **saving, **options)
    trainer.fit(module := Module(by), ckpt_path=resume and folder / f"{resume}.ckpt", weights_only=False)
    return flat(module.seen)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.seen, self.layer = [], torch.nn.Linear(1, 1)

    def forward(self, ids):
        self.seen.append(ids.tolist())
        return {"loss": self.layer(ids[:, None] / 10).sum()}


def with_transformers(build, folder, resume=None, kind=Trainer, steps=EPOCHS * STEPS):
    arguments = transformers.TrainingArguments(
        folder / "later" if resume else folder,
        per_device_train_batch_size=2,
        max_steps=steps,
        save_strategy="no" if resume else "steps",
        save_steps=2,
        use_cpu=True,
        disable_tqdm=True,
        report_to=[],
    )
    trainer = kind(model := Model(), arguments, train_dataset=build())
    trainer.train(resume and str(folder / f"checkpoint-{resume}"))
    return flat(model.seen)


def check_lightning(folder):
    for by in ("element", "file"):
        check_epochs(whole := with_lightning(by, folder / by))
        (folder / by / "seen.json").write_text(json.dumps(whole))
        for name, done in (("step=2", 2), (f"step={STEPS}", STEPS), ("epoch=0", STEPS), ("step=11", 11)):
            assert with_lightning(by, folder / by, name) == whole[4 * done :], (by, name)
        short = with_lightning(by, folder, limit_train_batches=2)
        assert len({tuple(short[i : i + 8]) for i in range(0, len(short), 8)}) == EPOCHS
    check_epochs(with_lightning("seeded", folder, reload_dataloaders_every_n_epochs=1))
    for by in ("samples", "stream"):
        check_epochs(whole := with_lightning(by, folder / by))
        for name, done in (("step=8", 8), ("epoch=0", STEPS)):
            assert with_lightning(by, folder / by, name) == whole[4 * done :], (by, name)


def check_accelerate():
    accelerator = accelerate.Accelerator(cpu=True)
    for build in (
        lambda: torch_loader(True),
        lambda: tp.DataLoader(pipeline("element"), 2),
        lambda: tp.DataLoader(pipeline("file"), 2),
    ):
        loader, steps = build(), []
        assert accelerator.prepare(loader) is loader
        for _ in range(EPOCHS):
            for batch in loader:
                steps.append(batch["ids"].tolist())
                if len(steps) == STEPS + 2:
                    state = tp.gather_state(loader)
        check_epochs(flat(steps))
        (loader := accelerator.prepare(build())).load_state_dict(state)
        assert [batch["ids"].tolist() for _ in range(2) for batch in loader] == steps[STEPS + 2 :]
    with pytest.raises(RuntimeError, match="load_state_dict"):
        list(accelerate.skip_first_batches(loader, 1))
    for unsplit in (tp.range(40).replicate(), list(range(40))):
        with pytest.raises(RuntimeError, match="would replace this"):
            accelerator.prepare(tp.DataLoader(unsplit))
    for dispatch in (True, False):
        accelerator.dataloader_config.dispatch_batches = dispatch
        for split in (tp.range(40).distribute("drop"), tp.range(40).shard(2, accelerator.process_index)):
            with pytest.raises(RuntimeError, match="split that again"):
                list(accelerator.prepare(torch.utils.data.DataLoader(split, 2)))
        loader = accelerator.prepare(torch.utils.data.DataLoader(tp.range(SAMPLES).shuffle(seed=0).replicate(), 2))
        check_epochs(flat([batch.tolist() for _ in range(EPOCHS) for batch in loader]))


def check_transformers(folder):
    for by in ("element", "file"):
        check_epochs(whole := with_transformers(lambda: pipeline(by), folder / by))
        (folder / by / "seen.json").write_text(json.dumps(whole))
        for done in (2, STEPS, STEPS + 4):
            assert with_transformers(lambda: pipeline(by), folder / by, done) == whole[4 * done :], (by, done)
    check_epochs(with_transformers(lambda: tp.DataLoader(pipeline("file"), 2), folder / "loader"))
    check_epochs(whole := with_transformers(lambda: torch_loader(True), folder / "samples"))
    for done in (2, STEPS):
        assert with_transformers(lambda: torch_loader(True), folder / "samples", done) == whole[4 * done :], done
    with pytest.raises(RuntimeError, match="split that again"):
        with_transformers(lambda: pipeline("element"), folder / "stock", kind=transformers.Trainer)
    with pytest.raises(ValueError, match="every sample"):
        with_transformers(lambda: tp.range(8).replicate(), folder / "whole")


def two_ranks(folder):
    check_lightning(folder / "lightning")
    check_accelerate()
    check_transformers(folder / "transformers")
    names = {"__name__": "__main__"}
    for block in re.findall(r"```python\n(.*?)```", (ROOT / "docs/ranks.md").read_text(), re.DOTALL):
        exec(block, names)


def one_rank(folder):
    for by in ("element", "file"):
        for name, resume in (
            ("lightning", lambda path: with_lightning(by, path, "step=8")),
            ("transformers", lambda path: with_transformers(lambda: pipeline(by), path, 8, steps=28)),
        ):
            before = json.loads((folder / name / by / "seen.json").read_text())[: 4 * 8]
            check_epochs(before + resume(folder / name / by))


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]))
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
