"""Trains a small language model straight from JSON Lines: read, tokenize, pack, batch.

    python examples/train_jsonl.py ["data/*.jsonl.gz" ...]

Each line is an object with a "text". Without files it learns from the docstrings of Python's standard library.
"""

import argparse
import ast
import gzip
import json
import os
import sysconfig
import tempfile
from pathlib import Path

import torch
from tokenizers import Tokenizer
from torch import nn
from tqdm import tqdm

import torch_poc as tp

CONTEXT, BATCH, WIDTH, HEADS = 64, 8, 64, 4


def write_docstrings(folder: Path) -> list[str]:
    for name in ("argparse", "difflib", "doctest", "inspect", "ipaddress", "tarfile", "threading", "turtle"):
        nodes = ast.walk(ast.parse((Path(sysconfig.get_path("stdlib")) / f"{name}.py").read_bytes()))
        texts = [ast.get_docstring(node) for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)]
        with gzip.open(folder / f"{name}.jsonl.gz", "wt") as file:
            file.writelines(json.dumps({"text": text}) + "\n" for text in texts if text)
    return [str(folder / "*.jsonl.gz")]


def pipeline(patterns: list[str], field: str, tokenizer, end: int) -> tp.Dataset:
    def tokenize(document: dict) -> list[int]:
        return [*tokenizer.encode(document[field]).ids, end]

    return (
        tp.list_files(patterns)
        .shuffle(seed=0)
        .interleave(tp.read_jsonl, cycle_length=8)
        .shuffle(10_000, seed=0)  # Still raw bytes here, so the buffer is small.
        .repeat()
        .map(tokenize)
        .pack(CONTEXT + 1)
        .batch(BATCH)
    )


class Model(nn.Module):
    def __init__(self, vocabulary: int) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, WIDTH), nn.Embedding(CONTEXT + 1, WIDTH)
        layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, dropout=0.0, batch_first=True, norm_first=True)
        self.layers = nn.TransformerEncoder(layer, 2, nn.LayerNorm(WIDTH), enable_nested_tensor=False)
        self.head = nn.Linear(WIDTH, vocabulary)

    def forward(self, tokens: torch.Tensor, segment_ids: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        """The loss of a packed batch. Neither attention nor prediction crosses from one document to the next."""
        together = segment_ids[:, :, None] == segment_ids[:, None, :]
        mask = ~together.tril().repeat_interleave(HEADS, 0)
        hidden = self.layers(self.tokens(tokens) + self.positions(positions), mask)
        goes_on = segment_ids[:, :-1] == segment_ids[:, 1:]
        return nn.functional.cross_entropy(self.head(hidden[:, :-1][goes_on]), tokens[:, 1:][goes_on])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("patterns", nargs="*", metavar="FILES", help="paths, globs or URLs")
    parser.add_argument("--field", default="text")
    parser.add_argument("--tokenizer", default="openai-community/gpt2", help="a name on the Hub, or a tokenizer.json")
    parser.add_argument("--end", default="<|endoftext|>", help="the token that ends a document")
    parser.add_argument("--steps", type=int, default=300)
    args = parser.parse_args()

    load = Tokenizer.from_file if os.path.isfile(args.tokenizer) else Tokenizer.from_pretrained
    tokenizer = load(args.tokenizer)
    if hasattr(tokenizer, "compile"):  # From tokenizers 1.0 on.
        tokenizer = tokenizer.compile()
    if (end := tokenizer.token_to_id(args.end)) is None:
        parser.error(f"the tokenizer has no token {args.end!r}: give --end")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    model = Model(tokenizer.get_vocab_size()).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)

    losses = []
    with tempfile.TemporaryDirectory() as folder:
        batches = pipeline(args.patterns or write_docstrings(Path(folder)), args.field, tokenizer, end)
        for batch in (bar := tqdm(batches.take(args.steps).prefetch().to(device), f"training on {device}", args.steps)):
            loss = model(**batch)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
            bar.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
    if losses:
        print(f"Loss: {losses[0]:.3f} at step 1, {losses[-1]:.3f} at step {len(losses)}.")


if __name__ == "__main__":
    main()
