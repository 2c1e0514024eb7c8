"""The functions that start a pipeline from files."""

import os
from collections.abc import Iterable
from typing import Any

import torch

from torch_poc.core.errors import integer
from torch_poc.dataset import Dataset
from torch_poc.formats.tokens import ReadTokens
from torch_poc.ops.list_files import ListFiles, find


def list_files(pattern: "str | os.PathLike[str] | Iterable[str | os.PathLike[str]]") -> Dataset[str]:
    """The files that match a glob pattern, or any of several, sorted. They are listed once, here.

    `**` matches any number of directories. A pattern that matches nothing is an error.
    """
    sizes = find(pattern)
    return Dataset(ListFiles(list(sizes), list(sizes.values())))


def read_tokens(
    path: "str | os.PathLike[str]", length: int, dtype: Any = None, *, stride: int | None = None
) -> Dataset[torch.Tensor]:
    """Windows of `length` token ids, as int64. Tokens after the last whole window are not read.

    Windows stay references until `batch` reads them, so a large shuffle buffer costs 16 bytes a window.

    Args:
        path: A raw file of little-endian integers, or a `.npy` file, which is read as one flat array.
        dtype: A raw file's integers; "uint16" by default. A `.npy` file names its own.
        stride: The distance between the starts of windows; `length` by default. For inputs and targets
            that use every token, read `context + 1` with a stride of `context`.
    """
    length = integer("read_tokens", "length", length, 1)
    stride = length if stride is None else integer("read_tokens", "stride", stride, 1)
    return Dataset(ReadTokens.of(os.fspath(path), length, stride, dtype))
