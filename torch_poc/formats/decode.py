"""decode: the fields of tar samples, decoded by their extensions."""

import functools
import io
import json
import math
import pickle
import zipfile
from codecs import BOM_UTF8
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from torch_poc.core import tree
from torch_poc.core.block import Block, Indices
from torch_poc.core.collate import Allocator, collate
from torch_poc.core.errors import DataError, Failure
from torch_poc.core.spec import torch_dtype
from torch_poc.formats.framing import MAX_RECORD_BYTES
from torch_poc.formats.npy import npy_layout
from torch_poc.formats.parsing import Parse, Parser
from torch_poc.formats.records import ADDRESS, SIZE, bytes_in, gather
from torch_poc.formats.tar import KEY, Samples

INTEGERS = ("cls", "cls2", "class", "count", "index", "inx", "id")
TEXTS = ("txt", "text", "transcript")
JSONS = ("json", "jsn")
IMAGES = ("jpg", "jpeg", "png", "ppm", "pgm", "pbm", "pnm", "bmp", "webp", "tif", "tiff")
PICKLES = ("pkl", "pickle", "pyd", "pth", "pt")


def extension(field: str) -> str:
    return field.rpartition(".")[2].lower()


@dataclass(frozen=True, eq=False, repr=False)
class Decode(Parse):
    name = "decode"
    images: bool = True
    allow_pickle: bool = False
    max_field_bytes: int = MAX_RECORD_BYTES

    def parser(self) -> Parser:
        return Fields(self.images, self.allow_pickle, self.max_field_bytes)


def _image(data: bytes) -> torch.Tensor:
    from torch_poc.images.decode import decode_whole

    return decode_whole(data)


@dataclass(frozen=True)
class Fields(Parser):
    images: bool
    allow_pickle: bool
    max_field_bytes: int

    def _decoder(self, field: Any) -> Callable[[bytes], Any] | None:
        kind = extension(field) if isinstance(field, str) else ""
        if kind in PICKLES and self.allow_pickle:
            return (lambda data: torch.load(io.BytesIO(data), weights_only=False)) if "t" in kind else pickle.loads
        if kind in IMAGES and self.images:
            return _image
        if kind in TEXTS:
            return lambda data: data.decode("utf-8-sig")
        if kind in INTEGERS:
            return lambda data: int(data.removeprefix(BOM_UTF8))
        return json.loads if kind in JSONS else {"npy": self._array, "npz": self._arrays}.get(kind)

    def _array(self, data: bytes) -> Any:
        start, shape, fortran, dtype = npy_layout(data)
        if dtype.hasobject:
            if not self.allow_pickle:
                raise ValueError("it is an array of pickled objects. If you trust it, pass allow_pickle=True")
            return np.load(io.BytesIO(data), allow_pickle=True)
        if start + math.prod(shape) * dtype.itemsize != len(data):
            raise ValueError(f"its {len(data) - start} bytes are not those of {dtype} in the shape {shape}")
        array = np.ndarray(shape, dtype, data, start, order="F" if fortran else "C")
        return array.astype(dtype.newbyteorder("="), order="C")

    def _arrays(self, data: bytes) -> dict[str, Any]:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            if (size := sum(member.file_size for member in archive.infolist())) > self.max_field_bytes:
                raise ValueError(f"it unpacks to {size} bytes, which is over max_field_bytes={self.max_field_bytes}")
            members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
            return {name: self._array(archive.open(m).read(m.file_size)) for name, m in members.items()}

    def unbatched(self, item: Any) -> list[Any] | None:
        columns = item.values() if isinstance(item, Mapping) else ()
        if not any(isinstance(c, list) and c and isinstance(c[0], bytes) for c in columns):
            return None
        leaves = tree.leaves(item)
        if len({(len(c),) if isinstance(c, list) else getattr(c, "shape", ())[:1] for c in leaves}) > 1:
            return None
        return tree.assemble(item, list(map(list, leaves)))

    def elements(self, items: list[Any], origins: Sequence[int], source: Block) -> list[Any]:
        decoder = functools.cache(self._decoder)
        results: list[Any] = []
        for item, place in zip(items, origins, strict=True):
            if not isinstance(item, Mapping):
                wrong = TypeError(f"decode: a sample is a dict, as read_tar gives, not {type(item).__name__}.")
                results.append(Failure(wrong, damage=False))
                continue
            results.append(sample := dict(item))
            try:
                for field, data in item.items():
                    if isinstance(data, bytes) and (decode := decoder(field)):
                        sample[field] = decode(data)
            except (ImportError, MemoryError) as error:
                results[-1] = Failure(error, damage=False)
            except Exception as error:
                where = "".join(f"{part}: " for part in [source.origin(place)] if part)
                bad = DataError(f'decode: {where}field "{field}" of sample {item.get(KEY)!r} is unreadable: {error}')
                bad.__cause__ = error
                results[-1] = Failure(bad)
        return results

    def batches(self, rows: Block, bounds: Sequence[int], allocate: Allocator) -> list[Any] | None:
        if type(rows) is not Samples or not (members := rows.members()).is_table():
            return None
        columns = {KEY: [members.keys[a:b] for a, b in pairwise(bounds)]}
        try:
            for field, spans in members.spans.items():
                columns[field] = self._column(field, spans, bounds, allocate)
        except Exception:  # The elements will tell which it was.
            return None
        return [dict(zip(columns, batch, strict=True)) for batch in zip(*columns.values(), strict=True)]

    def _column(self, field: str, spans: Indices, bounds: Sequence[int], allocate: Allocator) -> list[Any]:
        if extension(field) == "npy" and (stacked := self._stacked(spans, bounds, allocate)):
            return stacked
        decode = self._decoder(field)
        parts = (bytes_in(spans[a:b]) for a, b in pairwise(bounds))
        return [collate(list(map(decode, part)), allocate) if decode else part for part in parts]

    def _stacked(self, spans: Indices, bounds: Sequence[int], allocate: Allocator) -> list[Any] | None:
        """Arrays that have one header go from the read buffers straight into their batches."""
        [first] = bytes_in(spans[:1])
        array, (start, _, fortran, stored) = self._array(first), npy_layout(first)
        if fortran or not stored.isnative or (dtype := torch_dtype(stored)) is None:
            return None
        if (spans[:, SIZE] != len(first)).any():
            return None
        spans = spans[:, :2].copy()
        spans[:, SIZE] = start
        if gather(spans).numpy().tobytes() != first[:start] * len(spans):
            return None
        spans[:, ADDRESS] += start
        spans[:, SIZE] = array.nbytes
        return [gather(spans[a:b], allocate((b - a, *array.shape), dtype)) for a, b in pairwise(bounds)]
