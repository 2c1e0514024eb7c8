"""An ordinary training script, run with torch's loader and with torch_poc's. Two lines differ.

python examples/drop_in.py [--samples N] [--workers N]
"""

import argparse
import os
import time

import torch
from torch import nn

from torch_poc import DataLoader  # 1. Was: from torch.utils.data import DataLoader


class Pictures(torch.utils.data.Dataset):
    """Noise whose brightest channel is its class."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.images = torch.randint(0, 128, (96, 3, 224, 224), dtype=torch.uint8)
        self.images[torch.arange(96), torch.arange(96) % 3] += 127

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, i: int) -> tuple[torch.Tensor, int]:
        return self.images[i % 96], i % 3


def train(name: str, loader: torch.utils.data.DataLoader, device: str) -> None:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3))
    optimizer = torch.optim.Adam(model.to(device).parameters(), lr=0.01)
    for epoch in range(2):
        start, total = time.perf_counter(), 0.0
        for images, labels in loader:
            # This stays harmless: it does nothing to a batch that is on the device already.
            images, labels = images.to(device, non_blocking=True), labels.to(device, non_blocking=True)
            loss = nn.functional.cross_entropy(model(images[:, :, ::32, ::32] / 255), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.detach()
        mean, rate = float(total) / len(loader), len(loader.dataset) / (time.perf_counter() - start)
        print(f"{name:9}  epoch {epoch}  loss {mean:.4f}  {rate:9,.0f} samples/s")


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=100_000 if device == "cuda" else 20_000)
    parser.add_argument("--workers", type=int, default=min(8, len(os.sched_getaffinity(0))))
    args = parser.parse_args()
    data = Pictures(args.samples)
    options = {"batch_size": 256, "shuffle": True, "num_workers": args.workers, "pin_memory": device == "cuda"}

    train("torch", torch.utils.data.DataLoader(data, **options), device)
    train("torch_poc", DataLoader(data, **options, device=device), device)  # 2. Added: device=device


if __name__ == "__main__":
    main()
