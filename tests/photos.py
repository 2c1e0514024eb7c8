"""Real photographs, from scikit-image, and Pillow's way to do what decode_image does."""

import functools
import io

import numpy as np
import pytest
import skimage.data
import torch
from PIL import Image

import torch_poc as tp

NAMES = ("astronaut", "chelsea", "coffee", "rocket")
FILTERS = {"bilinear": Image.Resampling.BILINEAR, "bicubic": Image.Resampling.BICUBIC}
on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


@functools.cache
def photo(name="chelsea", size=None):
    image = Image.fromarray(getattr(skimage.data, name)())
    return image if size is None else image.resize(size, Image.Resampling.BICUBIC)


def encode(image, format="JPEG", **options):
    image.save(file := io.BytesIO(), format, **{"quality": 90, **options})
    return file.getvalue()


def opened(file):
    return Image.open(io.BytesIO(file)).convert("RGB")


def pixels(image):
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)


def batched(files, batch_size=None):
    return tp.from_tensor_slices({"image": files, "id": list(range(len(files)))}).batch(batch_size or len(files))


def decode(files, size=None, recipe="eval", dtype=torch.uint8, **options):
    (batch,) = batched(files).decode_image("image", size, recipe, dtype=dtype, **options)
    return batch["image"]


def centre_crop(image, size, resize, interpolation="bilinear"):
    """torchvision's Resize and CenterCrop."""
    short = min(image.size)
    width, height = (resize * side // short for side in image.size)
    left, top = round((width - size) / 2), round((height - size) / 2)
    return image.resize((width, height), FILTERS[interpolation]).crop((left, top, left + size, top + size))


def assert_near(found, wanted, mean, most=255):
    assert found.shape == wanted.shape
    distance = (found.cpu().float() - wanted.cpu().float()).abs()
    assert distance.mean() <= mean and distance.max() <= most, f"mean {distance.mean():.3f}, most {distance.max()}"


def write_folder(root, count=10, classes=("cat", "dog"), size=(64, 48)):
    for i in range(count):
        (folder := root / classes[i * len(classes) // count]).mkdir(parents=True, exist_ok=True)
        (folder / f"{i:03}.jpg").write_bytes(encode(photo(NAMES[i % 4], (size[0] + i, size[1]))))
    return sorted(root.glob("*/*.jpg"))
