"""Trains a ResNet-18 from a folder of images, with torch_poc and then with torch's DataLoader.

    python examples/train_images.py [FOLDER]

It reports the share of time that the device waited for data. FOLDER holds a folder of images for each class.
Without one it learns to tell apart a few of scikit-image's photographs.
"""

import argparse
import io
import math
import os
import random
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, RandomSampler

import torch_poc as tp

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
GPU = torch.cuda.is_available()
DEVICE, DTYPE = ("cuda", torch.bfloat16) if GPU else ("cpu", torch.float32)
Batch = tuple[torch.Tensor, torch.Tensor]


def with_torch_poc(files: tp.Dataset, batch_size: int, side: int) -> Iterator[Batch]:
    batches = (
        files.shuffle(seed=0)
        .repeat()
        .batch(batch_size)
        .decode_image("image", side, "train", device=DEVICE, dtype=DTYPE, mean=MEAN, std=STD, channels_last=True)
    )
    for batch in batches:
        yield batch["image"], batch["label"]


class Crops(torch.utils.data.Dataset):
    """The same recipe with Pillow."""

    def __init__(self, root: Path, classes: list[str], side: int) -> None:
        endings, self.side = Image.registered_extensions(), side
        found = [(path, label) for label, name in enumerate(classes) for path in (root / name).rglob("[!.]*")]
        self.samples = [(str(path), label) for path, label in found if path.suffix.lower() in endings]

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        path, label = self.samples[index]
        image = Image.open(path).convert("RGB")
        width = height = min(image.size)
        for _ in range(10):
            area, ratio = math.prod(image.size) * random.uniform(0.08, 1), (4 / 3) ** random.uniform(-1, 1)
            if area * ratio <= image.width**2 and area / ratio <= image.height**2:
                width, height = math.sqrt(area * ratio), math.sqrt(area / ratio)
                break
        x, y = random.uniform(0, image.width - width), random.uniform(0, image.height - height)
        crop = np.array(image.resize((self.side,) * 2, Image.Resampling.BILINEAR, (x, y, x + width, y + height)))
        return crop[:, ::-1].copy() if random.random() < 0.5 else crop, label


def with_torch(crops: Crops, batch_size: int, steps: int) -> Iterator[Batch]:
    """Tuned: a worker for each spare core, and uint8 through pinned memory, to be normalised on the device."""
    mean, std = (255 * torch.tensor(values, device=DEVICE) for values in (MEAN, STD))
    sampler, workers = RandomSampler(crops, num_samples=steps * batch_size), len(os.sched_getaffinity(0)) - 1
    for batch in DataLoader(crops, batch_size, sampler=sampler, num_workers=workers, pin_memory=GPU):
        images, labels = (tensor.to(DEVICE, non_blocking=True) for tensor in batch)
        yield images.to(DTYPE).sub_(mean).div_(std).permute(0, 3, 1, 2), labels


def convolution(inputs: int, outputs: int, side: int, stride: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, side, stride, side // 2, bias=False), nn.BatchNorm2d(outputs))


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.path = nn.Sequential(
            convolution(inputs, outputs, 3, stride), nn.ReLU(True), convolution(outputs, outputs, 3, 1)
        )
        self.shortcut = convolution(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (self.path(x) + self.shortcut(x)).relu_()


def resnet18(classes: int) -> nn.Module:
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    stem = convolution(3, 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, classes)
    return nn.Sequential(*stem, *map(Residual, widths, widths[1:]), *head)


class Moment:
    """The time at which the device has done all that was asked of it so far."""

    def __init__(self) -> None:
        self.time = torch.cuda.current_stream().record_event(torch.cuda.Event(True)) if GPU else time.perf_counter()

    def __sub__(self, earlier: "Moment") -> float:
        return earlier.time.elapsed_time(self.time) / 1000 if GPU else self.time - earlier.time


def train(name: str, batches: Iterable[Batch], classes: int, steps: int) -> None:
    torch.manual_seed(0)
    model = resnet18(classes).to(DEVICE, memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)
    starts, ends, losses = [], [], []
    for _, (images, labels) in zip(range(steps), batches, strict=False):
        starts.append(Moment())
        with torch.autocast(DEVICE, DTYPE, enabled=GPU):
            loss = nn.functional.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
        ends.append(Moment())
    first, last = losses[0].item(), torch.stack(losses[-5:]).mean().item()
    warm = steps // 4  # By then the model is tuned, and the batches that were made meanwhile are used up.
    seconds, waited = ends[-1] - ends[warm], sum(starts[i + 1] - ends[i] for i in range(warm, steps - 1))
    print(
        f"{name}: {(steps - 1 - warm) * len(labels) / seconds:,.0f} images/s; the {'GPU' if GPU else 'model'} waited "
        f"for data {waited / seconds:.1%} of the time; loss {first:.3f} -> {last:.3f}"
    )


def write_photographs(root: Path) -> Path:
    import skimage.data

    for name in ("astronaut", "chelsea", "coffee", "rocket"):
        photo = Image.fromarray(getattr(skimage.data, name)()).resize((500, 375))
        photo.save(file := io.BytesIO(), "JPEG", quality=96)
        (root / name).mkdir()
        for i in range(128):
            (root / name / f"{i}.jpg").write_bytes(file.getvalue())
    return root


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", nargs="?", type=Path, metavar="FOLDER")
    parser.add_argument("--steps", type=int, default=200 if GPU else 40)
    parser.add_argument("--batch-size", type=int, default=256 if GPU else 16)
    parser.add_argument("--size", type=int, default=224 if GPU else 64, help="the side of a crop")
    args = parser.parse_args()
    if args.steps < 2:
        parser.error("--steps must be at least 2")
    torch.backends.cudnn.benchmark = True
    with tempfile.TemporaryDirectory() as scratch:
        root = args.folder or write_photographs(Path(scratch))
        files = tp.image_folder(root)
        crops, classes = Crops(root, files.classes, args.size), len(files.classes)
        print(f"{len(files):,} images in {classes} classes, on {DEVICE}")
        train("torch_poc", with_torch_poc(files, args.batch_size, args.size), classes, args.steps)
        train("torch's DataLoader", with_torch(crops, args.batch_size, args.steps), classes, args.steps)


if __name__ == "__main__":
    main()
