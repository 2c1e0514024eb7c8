"""Lightning in one process, over every kind of dataset. Two ranks are in trainer_jobs.py."""

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from rank_data import Stream
from torch.utils.data import DistributedSampler

import torch_poc as tp

pytestmark = pytest.mark.filterwarnings("ignore")
SAMPLES, EPOCHS, STEPS = 12, 3, 4


class Plain(Stream):
    def __iter__(self):
        return iter(range(self.length))


class Counted(Stream):
    """It has a length, so Lightning never reads its end, and it does not rewind from a loaded one."""

    start = position = 0

    def __len__(self):
        return self.length

    def __iter__(self):
        start, self.start = self.start, 0
        for i in range(start, self.length):
            self.position = i + 1
            yield i

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.start = self.position = state["position"]


LOADERS = {
    "pipeline": lambda: tp.DataLoader(tp.range(SAMPLES).shuffle(), 3),
    "pipeline without len": lambda: tp.DataLoader(tp.range(SAMPLES).shuffle().filter(lambda i: True), 3),
    "shuffle": lambda: tp.DataLoader(range(SAMPLES), 3, shuffle=True),
    "sampler": lambda: tp.DataLoader(range(SAMPLES), 3, None, DistributedSampler(range(SAMPLES), 1, 0), num_workers=1),
    "stream": lambda: tp.DataLoader(Plain(SAMPLES), 3),
    "stream in workers": lambda: tp.DataLoader(Stream(SAMPLES), 3, num_workers=2),
    "stateful stream": lambda: tp.DataLoader(Counted(SAMPLES), 3),
}
ORDERED = "stream", "stateful stream"


class Module(lightning.LightningModule):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.seen, self.layer = kind, [], torch.nn.Linear(1, 1)

    def train_dataloader(self):
        return LOADERS[self.kind]()

    def training_step(self, batch):
        self.seen += batch.tolist()
        return self.layer(batch[:, None] / 10).sum()

    def val_dataloader(self):
        return tp.DataLoader(tp.range(2))

    def validation_step(self, batch):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def fit(kind, resume=None, callbacks=(), **options):
    torch.manual_seed(bool(resume))
    options = {"limit_val_batches": 0, "num_sanity_val_steps": 0, **options}
    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary"], False)
    trainer = lightning.Trainer(
        accelerator="cpu", callbacks=list(callbacks), enable_checkpointing=bool(callbacks), **quiet, **options
    )
    trainer.fit(module := Module(kind), ckpt_path=resume, weights_only=True)
    return trainer, module.seen


@pytest.mark.parametrize("kind", LOADERS)
def test_every_checkpoint_resumes_exactly(kind, tmp_path):
    by_step = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)
    _, whole = fit(kind, callbacks=[by_step, ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)], max_epochs=EPOCHS)
    epochs = [whole[i : i + SAMPLES] for i in range(0, len(whole), SAMPLES)]
    assert [sorted(epoch) for epoch in epochs] == [list(range(SAMPLES))] * EPOCHS
    assert kind in ORDERED or len(set(map(tuple, epochs))) == EPOCHS
    for name, done in (("step=1", 1), ("step=3", 3), ("step=4", 4), ("epoch=0", 4), ("step=6", 6), ("epoch=1", 8)):
        assert fit(kind, tmp_path / f"{name}.ckpt", max_epochs=EPOCHS)[1] == whole[3 * done :], name
    assert fit(kind, tmp_path / "epoch=0.ckpt", max_steps=EPOCHS * STEPS)[1] == whole[SAMPLES:]


@pytest.mark.parametrize("kind", LOADERS)
def test_a_checkpoint_of_a_validation_resumes_exactly(kind, tmp_path):
    saver = ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, save_on_train_epoch_end=False)
    options = {"max_epochs": EPOCHS, "limit_val_batches": 1, "val_check_interval": 2}
    _, whole = fit(kind, callbacks=[saver], **options)
    for done in (2, STEPS):
        assert fit(kind, tmp_path / f"step={done}.ckpt", **options)[1] == whole[3 * done :], done


@pytest.mark.parametrize("kind", LOADERS)
@pytest.mark.parametrize("stop", [{"max_steps": 2}, {"max_steps": STEPS}, {"max_epochs": 1}], ids=str)
def test_a_checkpoint_after_fit_resumes_exactly(kind, stop, tmp_path):
    trainer, before = fit(kind, **stop)
    trainer.save_checkpoint(tmp_path / "after.ckpt")
    assert before + fit(kind, tmp_path / "after.ckpt", max_steps=STEPS)[1] == fit(kind, max_epochs=1)[1]
    limit = {"max_epochs": 2} if "max_epochs" in stop else {"max_steps": 2 * STEPS}
    after = (before + fit(kind, tmp_path / "after.ckpt", **limit)[1])[SAMPLES:]
    assert sorted(after) == list(range(SAMPLES))
    assert kind in ORDERED or after[: len(before)] != before
