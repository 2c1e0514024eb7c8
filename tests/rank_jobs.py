"""What each rank runs in the torchrun tests: `rank_jobs.py JOB FOLDER`."""

import json
import os
import signal
import sys
from collections import Counter
from contextlib import suppress
from itertools import islice
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from helpers import plain
from rank_data import everyone, ids_in, mixed_and_packed, read_ids
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

import torch_poc as tp


def in_lockstep(batches, device="cpu"):
    """The batches, with a collective on the training group for each, as in training."""
    seen = []
    for batch in batches:
        dist.all_reduce(torch.ones(1, device=device))
        seen.append(batch)
    assert len(set(everyone(len(seen)))) == 1
    return seen


def shards(folder):
    return tp.list_files(folder / "shards/*.txt")


def check_seeds_and_epochs():
    torch.manual_seed(dist.get_rank())
    for ds in (tp.range(100).shuffle(), tp.range(10).flat_map(lambda i: tp.range(10 * i, 10 * i + 10).shuffle())):
        for by in ("element", "file"):
            part = ds.distribute("allow", by=by)
            if dist.get_rank() == 0:
                next(iter(part))
            first, second = ([i for own in everyone(list(part)) for i in own] for _ in range(2))
            assert sorted(first) == sorted(second) == list(range(100)) and first != second


def check_equal_steps(folder, device="cpu"):
    records = shards(folder).shuffle().interleave(read_ids, 2).map(lambda i: {"id": i})
    keeps = [lambda row: True, lambda row: row["id"] % 3 == 0]
    for by in ("element", "file"):
        for keep in keeps:
            wanted = [i for i in range(17) if keep({"id": i})]
            builds = [
                lambda *a, **k: records.filter(keep).batch(2).distribute(*a, **k).to(device),
                lambda *a, **k: records.distribute(*a, **k).filter(keep).batch(2).to(device).prefetch(),
                lambda *a, **k: tp.DataLoader(
                    records.filter(keep).distribute(*a, **k), 2, num_workers=1, device=device
                ),
            ]
            for build in builds:
                padded = build("pad", by=by, mask_key="real")
                if dist.get_rank() == 1:
                    next(iter(padded))
                batches = in_lockstep(padded, device)
                assert {batch["real"].device.type for batch in batches} == {device}
                real = [i for batch in batches for i in batch["id"][batch["real"]].tolist()]
                assert sorted(i for part in everyone(real) for i in part) == wanted
            for build in builds if keep is keeps[0] else ():
                kept = [i for batch in in_lockstep(build("drop", by=by), device) for i in batch["id"].tolist()]
                kept = [i for part in everyone(kept) for i in part]
                assert 12 <= len(kept) == len(set(kept))


def check_ends():
    world = dist.get_world_size()
    for uneven, length in (("drop", 7 // world), ("pad", -(-7 // world))):
        loader = tp.DataLoader(tp.range(7).distribute(uneven, by="file"), 2)
        assert len(loader) == len(in_lockstep(loader)) == -(-length // 2)
    lonely = tp.from_tensors({"id": 5})
    assert list(lonely.distribute("pad", by="file", mask_key="real")) == [{"id": 5, "real": dist.get_rank() == 0}]
    assert list(tp.range(0).distribute("drop", by="file")) == []
    part = lonely.distribute("drop", by="file")
    if dist.get_rank():
        with pytest.raises(ValueError, match="gets no elements"):
            next(iter(part))
    for uneven, options in (("drop", {}), ("pad", {"mask_key": "real"})):
        ds = tp.range(3).flat_map(lambda i: tp.range(10 * i, 13 * i + 1)).map(lambda i: {"id": i})
        ds = ds.distribute(uneven, by="file", **options).batch(2)
        iterator, states, whole = iter(ds), [], []
        while len(states) == len(whole):
            states.append(iterator.state_dict())
            whole += plain(list(islice(iterator, 1)))
        for step, state in enumerate([*states, iterator.state_dict()]):
            (iterator := iter(ds)).load_state_dict(tp.gather_state(state))
            assert plain(list(iterator)) == whole[step:]


def check_an_interrupted_rank_stays_in_step():
    interrupts = [KeyboardInterrupt] * dist.get_rank()

    def interrupted(x):
        if x > 50 and interrupts:
            raise interrupts.pop()
        return x

    iterator, seen = iter(tp.range(120).map(interrupted).distribute("drop", by="file")), []
    for _ in range(dist.get_rank() + 1):
        with suppress(KeyboardInterrupt):
            seen.extend(iterator)
    assert seen == list(range(dist.get_rank(), 120, dist.get_world_size())) and not interrupts


def check_refusals(folder):
    rank = dist.get_rank()
    with pytest.raises(ValueError, match=r"distribute.*shard.*replicate"):
        iter(tp.range(4))
    with pytest.raises(ValueError, match="rank 0 has batch_size=2, but rank 1 has batch_size=3"):
        tp.range(9).batch(2 + rank).distribute("drop")
    with pytest.raises(ValueError, match=r"see different files.*rank 0 has files=2 files.*rank 1 has files=1 files"):
        tp.list_files(folder / ("shards/0.txt" if rank else "shards/*.txt")).distribute("drop", by="file")
    flagged = tp.range(12).distribute("drop", by="file")
    with pytest.raises(RuntimeError, match="out of step"):
        list(flagged) if rank else tp.gather_state(iter(flagged))
    with pytest.raises(RuntimeError, match=r"Use tp\.DataLoader"):
        list(torch.utils.data.DataLoader(flagged, num_workers=1))


def check_groups():
    rank, world = dist.get_rank(), dist.get_world_size()
    mesh = init_device_mesh("cpu", (1, world), mesh_dim_names=("dp", "tp"))
    assert list(tp.range(6).distribute("drop", group=mesh["dp"])) == list(range(6))
    assert list(tp.range(6).distribute("drop", by="file", group=mesh["tp"])) == list(range(rank, 6, world))
    torch.manual_seed(rank)
    assert len(set(everyone(tuple(tp.range(20).shuffle().distribute("drop", group=mesh["dp"]))))) == 1
    with pytest.raises(ValueError, match="data-parallel dimension"):
        tp.range(6).distribute("drop", group=mesh)
    ends = dist.new_group([0, world - 1])
    if rank in (0, world - 1):
        assert list(tp.range(5).distribute("drop", by="file", group=ends)) == ([1, 3] if rank else [0, 2])


class Training:
    """DDP on a mixed, filtered, packed and shuffled stream, which writes down every token that it trains on."""

    def __init__(self, folder, by, device="cpu"):
        options = {"by": by, "lanes": 6} if by == "file" else {}
        ds = mixed_and_packed(folder, seed=None).distribute("pad", mask_key="real", **options)
        self.loader = tp.DataLoader(ds, 2, num_workers=dist.get_world_size() % 2, device=device)
        self.model = DistributedDataParallel(torch.nn.Linear(4, 1).to(device))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01)
        self.folder, self.batches = folder / by, None

    def train(self, steps=None):
        self.batches, seen = self.batches or iter(self.loader), []
        for batch in islice(self.batches, steps):
            self.model(batch["tokens"] / 1e4).square().mean().backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            seen += ids_in([{"tokens": batch["tokens"][batch["real"]]}])
        return [token for part in everyone(seen) for token in part]

    def save(self, seen):
        state = tp.gather_state(self.loader) if self.folder.name == "file" else self.loader.state_dict()
        dcp.save({"model": self.model.state_dict(), "data": state}, checkpoint_id=self.folder)
        if dist.get_rank() == 0:
            (self.folder / "seen.json").write_text(json.dumps(seen))

    def load(self):
        state = {"model": self.model.state_dict(), "data": self.loader.state_dict()}
        dcp.load(state, checkpoint_id=self.folder)
        self.loader.load_state_dict(state["data"])
        return json.loads((self.folder / "seen.json").read_text())


def check_all(folder):
    check_seeds_and_epochs()
    check_equal_steps(folder)
    check_ends()
    check_an_interrupted_rank_stays_in_step()
    check_refusals(folder)
    check_groups()


def crash(folder):
    check_all(folder)
    runs = [Training(folder, by) for by in ("element", "file")]
    for run in runs:
        run.save(run.train(5))
        run.train(2)
    if dist.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    runs[1].train()


def restart(folder, device="cpu"):
    wanted = Counter(ids_in(mixed_and_packed(folder).replicate()))
    for by in ("element", "file"):
        run = Training(folder, by, device)
        before, rest = run.load(), run.train()
        assert before and rest and Counter(before + rest) == wanted
        run.batches = None
        assert Counter(following := run.train()) == wanted and following[:20] != before[:20]
        assert len({tuple(weights) for weights in everyone(run.model.module.weight[0].tolist())}) == 1


def grow(folder):
    restart(folder)
    check_all(folder)


def gloo_on_gpu(folder):
    check_equal_steps(folder, "cuda")
    for by in ("element", "file"):
        run = Training(folder, by, "cuda")
        run.save(run.train(5))


def nccl(folder):
    restart(folder, "cuda")
    check_equal_steps(folder, "cuda")
    assert tp.gather_state(iter(tp.range(3).distribute("drop")))["state"]


if __name__ == "__main__":
    dist.init_process_group("nccl" if sys.argv[1] == "nccl" else "gloo")
    globals()[sys.argv[1]](Path(sys.argv[2]))
    dist.destroy_process_group()
