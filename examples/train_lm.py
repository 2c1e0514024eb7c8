"""Trains a small byte-level language model from token shards. Interrupt it, run it again, and it goes on exactly.

    python examples/train_lm.py [TEXT FILES]

Without files it learns from the source of Python's standard library.
"""

import argparse
import hashlib
import signal
import sys
import sysconfig
import threading
from pathlib import Path

import numpy as np
import torch
from torch import nn
from tqdm import tqdm

import torch_poc as tp

CONTEXT, BATCH, SHARDS = 64, 32, 16


def write_shards(texts: list[Path], out: Path) -> Path:
    """Write the files' bytes as tokens, unless that is done, and return a folder that is named after them."""
    data = b"\n".join(path.read_bytes() for path in texts)
    if len(data) < SHARDS * (CONTEXT + 1):
        sys.exit(f"The text has {len(data)} bytes; at least {SHARDS * (CONTEXT + 1)} are needed.")
    folder = out / hashlib.sha256(data).hexdigest()[:12]
    if not folder.exists():
        partial = folder.with_suffix(".partial")
        partial.mkdir(parents=True, exist_ok=True)
        for i, tokens in enumerate(np.array_split(np.frombuffer(data, np.uint8), SHARDS)):
            tokens.astype(np.uint16).tofile(partial / f"shard-{i:02}.bin")
        partial.rename(folder)
    return folder


def pipeline(folder: Path, device: str) -> tp.Dataset:
    return (
        tp.list_files([folder / f"shard-{i:02}.bin" for i in range(SHARDS)])
        .shuffle(seed=0)
        .interleave(lambda path: tp.read_tokens(path, CONTEXT + 1, stride=CONTEXT), cycle_length=8, block_length=4)
        .shuffle(10_000, seed=0)
        .batch(BATCH)
        .repeat()
        .to(device)
    )


class Model(nn.Module):
    def __init__(self, width: int = 128) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(256, width), nn.Embedding(CONTEXT, width)
        layer = nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.0, batch_first=True, norm_first=True)
        self.layers = nn.TransformerEncoder(layer, 2, nn.LayerNorm(width), enable_nested_tensor=False)
        self.head = nn.Linear(width, 256)
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(CONTEXT))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self.layers(self.tokens(tokens) + self.places.weight, self.mask, is_causal=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("texts", nargs="*", type=Path, metavar="TEXT FILE")
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--out", type=Path, default=Path("runs/train_lm"), help="for shards and the checkpoint")
    args = parser.parse_args()
    if missing := [str(path) for path in args.texts if not path.is_file()]:
        parser.error(f"no such file: {', '.join(missing)}")

    folder = write_shards(args.texts or sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")), args.out)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    model = Model().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    batches, losses = iter(pipeline(folder, device)), []

    parts, file = {"model": model, "optimizer": optimizer, "data": batches}, folder / "checkpoint.pt"
    if file.exists():
        saved = torch.load(file, map_location="cpu", weights_only=True)
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        losses = saved["losses"]
        print(f"Resuming after step {len(losses)} from {file}. Delete it to start again.")

    def save() -> None:
        state = {name: part.state_dict() for name, part in parts.items()}
        torch.save({**state, "losses": losses}, file.with_suffix(".partial"))
        file.with_suffix(".partial").replace(file)

    # An interrupt ends the loop between two steps, so that the model and the data are saved at the same point.
    interrupted = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: interrupted.set())

    with tqdm(total=args.steps, initial=len(losses), desc=f"training on {device}") as bar:
        while len(losses) < args.steps and not interrupted.is_set():
            batch = next(batches)
            loss = nn.functional.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
            bar.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
            bar.update()
            if len(losses) % 100 == 0:
                save()
    save()
    if losses:
        print(f"Loss: {losses[0]:.3f} at step 1, {np.mean(losses[-20:]):.3f} by step {len(losses)}.")
    if interrupted.is_set():
        print("Interrupted. Run this again to go on with the very next batch.")


if __name__ == "__main__":
    main()
