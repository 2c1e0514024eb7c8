"""The header of a `.npy` file."""

import functools
import io
import tokenize
from typing import Any

import numpy as np

Layout = tuple[int, tuple[int, ...], bool, np.dtype[Any]]


def npy_layout(data: bytes) -> Layout:
    """Where the values start, their shape, whether they are in Fortran order, and their dtype; or a ValueError."""
    width = 2 if data[6:7] == b"\x01" else 4
    return _parsed(data[: 8 + width + min(int.from_bytes(data[8 : 8 + width], "little"), 1 << 16)])


@functools.lru_cache(maxsize=4096)  # NumPy takes longer for a header than everything else takes for a sample.
def _parsed(header: bytes) -> Layout:
    file, formats = io.BytesIO(header), np.lib.format
    read = formats.read_array_header_1_0 if formats.read_magic(file)[0] == 1 else formats.read_array_header_2_0
    try:
        return len(header), *read(file)
    except (tokenize.TokenError, SyntaxError, TypeError) as error:
        raise ValueError(f"its header is damaged: {error}") from error
