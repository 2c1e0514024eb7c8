"""Trains a small language model with DDP on shards of tokens, and resumes on any number of ranks that divides 8.

torchrun --nproc-per-node 2 examples/ddp.py --out run --steps 100
torchrun --nproc-per-node 4 examples/ddp.py --out run --steps 200
"""

import argparse
import os
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

import torch_poc as tp

VOCABULARY, CONTEXT = 256, 64


def write_shards(folder: Path) -> None:
    """Stands in for a tokenised corpus: shards of very different sizes, in which each token hints at the next."""
    folder.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(0)
    for number in range(32):
        tokens = np.cumsum(rng.integers(1, 4, rng.integers(2_000, 40_000))) % VOCABULARY
        tokens.astype(np.uint16).tofile(folder / f"{number:02}.bin")


def pipeline(folder: Path, device: torch.device) -> tp.Dataset:
    """Lanes fix the stream, whatever the number of ranks. The ranks agree on the shuffles' seed in `distribute`."""
    return (
        tp.list_files(folder / "*.bin")
        .shuffle()
        .repeat()
        .interleave(lambda path: tp.read_tokens(path, CONTEXT + 1, stride=CONTEXT), cycle_length=4)
        .shuffle(1000)
        .batch(16)
        .distribute("drop", by="file", lanes=8)
        .to(device)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("run"), help="the folder for the shards and the checkpoint")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()

    device = torch.device("cpu")
    if args.device == "cuda":
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    dist.init_process_group("nccl" if args.device == "cuda" else "gloo")
    first, path = dist.get_rank() == 0, args.out / "checkpoint.pt"
    if first and not path.exists():
        write_shards(args.out / "shards")
    dist.barrier()

    model = nn.Sequential(nn.Embedding(VOCABULARY, 64), nn.Linear(64, VOCABULARY)).to(device)
    model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    batches, done = iter(pipeline(args.out / "shards", device)), 0
    if path.exists():
        saved = torch.load(path, map_location=device)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        batches.load_state_dict(saved["data"])
        done = saved["step"]
        if first:
            print(f"resumed at step {done}, with a world size of {dist.get_world_size()}")

    for step in range(done + 1, args.steps + 1):
        tokens = next(batches)
        loss = nn.functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 10 == 0 or step == args.steps:
            data = tp.gather_state(batches)  # Every rank calls this, and rank 0 saves the positions of all.
            if first:
                state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "data": data, "step": step}
                torch.save(state, path.with_suffix(".new"))
                path.with_suffix(".new").replace(path)
                print(f"step {step}: loss {loss.item():.3f}")
    batches.close()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
