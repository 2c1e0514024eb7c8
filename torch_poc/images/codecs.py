"""Tells images apart by content, and decodes them on the CPU: JPEGs with simplejpeg, and the rest with Pillow."""

import functools
import io
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torch_poc.core.errors import DataError
from torch_poc.native.images import DAMAGED, OTHER, File
from torch_poc.storage import require

# Not all that Pillow reads: for PostScript, say, it would start another program.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF")
_ORIENTATION = 0x112
# libjpeg's warnings for rows that it has filled with grey, or with noise.
_LOST_ROWS = re.compile("premature end|bad Huffman|bad arithmetic|instead of RST", re.IGNORECASE)


def inspect(files: Sequence[File], headers: NDArray[Any], max_pixels: int) -> dict[int, Exception]:
    """Fill in the headers of files that are no JPEGs. Returns the errors of those that must not be decoded."""
    errors: dict[int, Exception] = {
        i: DataError("the JPEG image is cut short, or its markers are damaged.")
        for i in np.flatnonzero(headers["kind"] == DAMAGED).tolist()
    }
    for i in np.flatnonzero(headers["kind"] == OTHER).tolist():
        try:
            with _opened(files[i]) as image:
                headers["size"][i], headers["orientation"][i] = image.size[::-1], _orientation(image)
        except DataError as error:
            errors[i] = error
    for i in np.flatnonzero(headers["size"].prod(1, dtype=float) > max_pixels).tolist():
        height, width = headers["size"][i]
        errors[i] = DataError(f"the image has {width} x {height} pixels, which is over max_pixels={max_pixels:,}.")
    headers[list(errors)] = DAMAGED, (1, 1), 0, 1, 0  # One pixel, so that they need no care while crops are chosen.
    return errors


def decode_jpeg(file: File, height_at: int, factor: int, out: NDArray[np.uint8]) -> None:
    """Fill `out` with the top rows of a JPEG that is reduced by `factor`. It needs all rows unless `height_at`."""
    data: Any = file
    rows, width, _ = out.shape
    if height_at:  # Told that the image ends there, libjpeg spends nothing on the rows below.
        data, height = bytearray(file), int.from_bytes(file[height_at : height_at + 2], "big")
        data[height_at : height_at + 2] = min(height, rows * factor).to_bytes(2, "big")
    try:
        _simplejpeg()(data, min_height=int(factor > 1), min_width=width * (factor > 1), buffer=out)
    except ValueError as error:
        if height_at and str(error).endswith("extraneous bytes before marker 0xd9"):  # The rows below.
            return
        if _LOST_ROWS.search(str(error)):
            raise DataError(f"the JPEG image is damaged: {error}.") from None
        decode_other(file, factor, out)  # A harmless oddity stops simplejpeg too, but not Pillow.


def decode_other(file: File, factor: int, out: NDArray[np.uint8]) -> None:
    """Fill `out` with the top rows of any image that is reduced by `factor`, as stored. Alpha is left out."""
    with _opened(file) as image:
        if image.mode.startswith(("I", "F")):  # Pillow would turn all but the darkest of 16 bits white.
            values = np.asarray(image)
            if image.mode == "F" or values.min() < 0 or values.max() > 0xFFFF:
                raise DataError("its pixels are floats or wider than 16 bits, so their range is unknown")
            out[...] = values[: len(out), :, None] >> 8
        else:
            image.info.pop("transparency", None)
            rgb = image if image.mode == "RGB" else image.convert("RGB")
            out[...] = np.asarray(rgb.reduce(factor) if factor > 1 else rgb)[: len(out)]


@functools.cache
def _simplejpeg() -> Any:
    return require("simplejpeg", "images", "decode_image").decode_jpeg


@contextmanager
def _opened(file: File) -> Iterator[Any]:
    pillow = require("PIL.Image", "images", "decode_image")
    pillow.init()
    try:
        yield pillow.open(io.BytesIO(file), formats=[name for name in _FORMATS if name in pillow.OPEN])
    except pillow.UnidentifiedImageError:
        start = f"starts with {bytes(file[:12])!r}" if file else "is empty"
        raise DataError(f"this is no {', '.join(_FORMATS[:-1])} or {_FORMATS[-1]} image: it {start}.") from None
    except MemoryError:
        raise
    except Exception as error:  # Pillow's readers raise all kinds.
        raise DataError(f"the image cannot be decoded: {str(error).rstrip('.')}.") from error


def _orientation(image: Any) -> int:
    """Without `getexif`, which decodes a PNG. A TIFF has no such block, and Pillow turns it upright itself."""
    exif = require("PIL.Image", "images", "decode_image").Exif()
    try:
        exif.load(image.info.get("exif", b""))
        return int(exif[_ORIENTATION]) if exif.get(_ORIENTATION) in range(1, 9) else 1
    except Exception:  # Broken metadata does not spoil the pixels.
        return 1
