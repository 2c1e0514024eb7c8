"""What is cut from each image, and what values its pixels become."""

import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from torch_poc.core import seeds
from torch_poc.images import checks

_ATTEMPTS = 10
MAX_PIXELS = 89_000_000


class Views(NamedTuple):
    """Where each output lies in its upright image. Each array has a row an image, and a column for y and for x."""

    origin: NDArray[Any]
    """The outer edge of the first output pixel."""
    step: NDArray[Any]
    """Image pixels for each output pixel; negative for a mirror image."""
    low: NDArray[Any]
    high: NDArray[Any]
    """The pixels that the filter may read are those from `low` up to `high`."""
    shape: NDArray[Any]
    """The output's size."""


@dataclass(frozen=True)
class Recipe:
    """`decode_image`'s arguments. The kernels trust them, so they are checked here, where a graph's pass too."""

    size: Any = None
    recipe: str = "eval"
    scale: Any = (0.08, 1.0)
    ratio: Any = (3 / 4, 4 / 3)
    flip: float = 0.5
    resize: Any = None
    interpolation: str = "bilinear"
    mean: Any = None
    std: Any = None
    dtype: torch.dtype = torch.uint8
    channels_last: bool = False
    max_pixels: int = MAX_PIXELS

    def __post_init__(self) -> None:
        size = None if self.size is None else checks.size(self.size)
        if size is None and (self.train or self.resize is not None):
            raise ValueError('decode_image: recipe="train" and resize need a size.')
        if self.dtype is torch.uint8 and not (self.mean is None and self.std is None):
            raise ValueError("decode_image: mean and std need a float dtype, not torch.uint8.")
        checks.one_of("recipe", self.recipe, ("train", "eval"))
        checks.one_of("interpolation", self.interpolation, ("bilinear", "bicubic"))
        checks.one_of("dtype", self.dtype, (torch.uint8, torch.float16, torch.bfloat16, torch.float32))
        plain = {
            "size": size,
            "scale": checks.interval("scale", self.scale),
            "ratio": checks.interval("ratio", self.ratio),
            "flip": checks.numbers("flip", self.flip, 1, "a chance from 0 to 1", lambda x: 0 <= x <= 1)[0],
            "resize": size and checks.resize(self.resize, min(size)),
            "mean": checks.channels("mean", self.mean, "numbers from 0 to 1", lambda x: 0 <= x <= 1),
            "std": checks.channels("std", self.std, "positive numbers", lambda x: x > 0),
            "channels_last": bool(self.channels_last),
            "max_pixels": checks.bounded("max_pixels", self.max_pixels, 1, checks.MOST_PIXELS),
        }
        vars(self).update(plain)

    @property
    def train(self) -> bool:
        return self.recipe == "train"

    @property
    def cubic(self) -> bool:
        return self.interpolation == "bicubic"

    def views(self, sizes: NDArray[np.int64], keys: NDArray[np.uint64]) -> Views:
        """For upright images of these heights and widths. Each image's draws depend on its key alone."""
        zeros = np.zeros_like(sizes)
        if self.size is None:
            return Views(zeros, zeros + 1, zeros, sizes, sizes)
        shape = zeros + self.size
        if not self.train:
            resized = self._resized(sizes)
            step = sizes / resized
            return Views(np.rint((resized - shape) / 2) * step, step, zeros, sizes, shape)
        counters: Any = keys[:, None] + np.arange(2 * _ATTEMPTS + 3, dtype=np.uint64)
        uniform = (seeds.keys(0, counters) >> np.uint64(11)) / 2.0**53
        crop, corner = self._crops(sizes, uniform[:, 1:])
        flipped = (uniform[:, :1] < self.flip) & [False, True]
        return Views(corner + crop * flipped, np.where(flipped, -crop, crop) / shape, corner, corner + crop, shape)

    def _resized(self, sizes: NDArray[np.int64]) -> Any:
        """The least sizes that keep the proportions, and cover the output enlarged by `resize`."""
        cover = np.array(self.size) * self.resize // min(self.size)
        return np.maximum(cover, sizes * cover[::-1] // sizes[:, ::-1])

    def _crops(self, sizes: NDArray[np.int64], uniform: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        """Sizes and corners with the distribution of torchvision's RandomResizedCrop."""
        (least, most), (narrowest, widest) = self.scale, self.ratio
        area = sizes.prod(1, keepdims=True) * (least + (most - least) * uniform[:, 2::2])
        ratio = narrowest * np.exp(math.log(widest / narrowest) * uniform[:, 3::2])
        height, width = np.rint(np.sqrt(area / ratio)), np.rint(np.sqrt(area * ratio))
        fits = (height > 0) & (height <= sizes[:, :1]) & (width > 0) & (width <= sizes[:, 1:])
        first = np.arange(len(sizes)), fits.argmax(1)
        found = fits[first][:, None]
        central = np.clip(np.rint(sizes[:, ::-1] * [1 / narrowest, widest]), 1, sizes)
        crop = np.where(found, np.stack([height[first], width[first]], 1), central)
        return crop, np.floor(np.where(found, (sizes - crop + 1) * uniform[:, :2], (sizes - crop) / 2))

    def table(self, device: torch.device | None = None) -> torch.Tensor:
        """Each channel's output value for each level from 0 to 255."""
        return _table(self.mean or (0.0,), self.std or (1.0,), self.dtype, device)


WHOLE = Recipe()
"""Whole images, as uint8."""


@functools.cache
def _table(
    mean: tuple[float, ...], std: tuple[float, ...], dtype: torch.dtype, device: torch.device | None
) -> torch.Tensor:
    levels: Any = np.tile(np.arange(256, dtype=np.float32), (3, 1))
    if dtype is not torch.uint8:
        levels = (levels / 255 - np.array(mean, np.float32)[:, None]) / np.array(std, np.float32)[:, None]
    return torch.from_numpy(levels).to(dtype).to(device)
