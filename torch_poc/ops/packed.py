"""Packed rows as references to parts of documents, which are copied once, into the batch."""

from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from itertools import chain, pairwise
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from torch_poc.core import tree
from torch_poc.core.block import Block, Index, Objects
from torch_poc.core.collate import Allocator, heap
from torch_poc.core.spec import torch_dtype

Document: TypeAlias = tuple[int, Sequence[NDArray[Any]]]
"""A count of tokens, and an array for each field."""
Row: TypeAlias = list[tuple[Any, int, int]]
"""Segments: each a document's arrays, a start and a stop."""

BARE = "tokens"
"""The field that a document goes to if it is no dict."""
ADDED = ("segment_ids", "positions")
_IGNORED_LABEL = -100
_TOKENS_TOGETHER = 16_384
"""Single rows are written this many tokens at a time, and a row that is kept keeps that much memory."""


class Layout:
    """The fields of every row: each a name, a dtype and the shape of one token."""

    def __init__(self, length: int, padding_values: Any, fields: Any) -> None:
        self.length, self.padding_values = length, padding_values
        self.fields: Any = None
        self.names: list[str] = []
        self.fitting: set[Hashable] = set()
        """The names, dtypes and token shapes of documents that have passed the check."""
        if fields:
            self._adopt([(name, dtype, tuple(shape)) for name, dtype, shape in fields])

    def document(self, element: Any) -> Document:
        if type(element) is torch.Tensor:
            element = element.numpy()
        if type(element) is np.ndarray and element.ndim == 1 and (BARE, element.dtype) in self.fitting:
            return len(element), (element,)
        fields = element if type(element) is dict or isinstance(element, Mapping) else {BARE: element}
        form: list[Any] = [*fields]
        arrays, sizes = [], set()
        for array in fields.values():
            if type(array) is not np.ndarray:
                array = array.numpy() if isinstance(array, torch.Tensor) else np.asarray(array)
            arrays.append(array)
            shape = array.shape
            sizes.add(shape[0] if shape else None)
            form.append(array.dtype if len(shape) == 1 else (array.dtype, shape[1:]))
        size = sizes.pop() if len(sizes) == 1 else None
        if size is None or isinstance(element, tuple):
            found = "a tuple" if isinstance(element, tuple) else f"of shapes {[array.shape for array in arrays]}"
            raise ValueError(f"a document must be a sequence of numbers, or a dict of equally long ones, not {found}.")
        if size and tuple(form) not in self.fitting:
            if wide := [array for array in arrays if array.dtype == np.uint64]:
                _check_int64(wide)
            names = form[: len(arrays)]
            self._check([(name, array.dtype, array.shape[1:]) for name, array in zip(names, arrays, strict=True)])
            if names != self.names or wide:
                return size, [arrays[names.index(name)] for name in self.names]
            self.fitting.add(tuple(form))
        return size, arrays

    def _check(self, form: Sequence[tuple[str, np.dtype[Any], tuple[int, ...]]]) -> None:
        for name, dtype, _ in form:
            if torch_dtype(dtype) is None or name in ADDED or not isinstance(name, str):
                raise ValueError(f"cannot pack field {name!r} of dtype {dtype}: map it to numbers, rename or drop it.")
        found = [(name, "int64" if dtype.kind in "iu" else dtype.name, shape) for name, dtype, shape in form]
        if self.fields is None:
            self._adopt(found)
        wanted = {name: (dtype, shape) for name, dtype, shape in self.fields}
        if len(found) != len(wanted) or not all(
            name in wanted and shape == wanted[name][1] and np.can_cast(dtype, wanted[name][0])
            for name, dtype, shape in found
        ):
            raise ValueError(f"all documents must have the fields of the first, {self.fields}, but this has {found}.")

    def _adopt(self, fields: list[tuple[str, str, tuple[int, ...]]]) -> None:
        names, given = [name for name, _, _ in fields], self.padding_values
        values = given if isinstance(given, dict) else {name: given or 0 for name in names if name != "labels"}
        if extra := values.keys() - set(names):
            raise ValueError(f"padding_values names {sorted(extra)}, but the documents have {names}.")
        self.padding = []
        for name, dtype, shape in fields:
            value = values.get(name, _IGNORED_LABEL if name == "labels" else 0)
            if np.dtype(dtype).kind in "bi" and np.array(value).astype(dtype) != value:
                raise ValueError(f"cannot pad field {name!r} with {value}, which is no {dtype}.")
            self.padding.append(np.broadcast_to(np.array(value, dtype), (self.length, *shape)))
        self.fields, self.names = fields, names

    @cached_property
    def ramp(self) -> NDArray[np.int64]:
        return np.arange(self.length, dtype=np.int64)

    def render(self, rows: Sequence[Row], allocate: Allocator) -> dict[str, torch.Tensor]:
        length, padding, ramp = self.length, self.padding, self.ramp
        outs = {
            name: allocate((len(rows), length, *shape), getattr(torch, dtype))
            for name, dtype, shape in (*self.fields, *[(name, "int64", ()) for name in ADDED])
        }
        *fields, ids, positions = (out.numpy().reshape(len(rows) * length, *out.shape[2:]) for out in outs.values())
        segments, at = [], 0
        for row in rows:
            end = at + length
            for number, segment in enumerate(row, 1):
                size = segment[2] - segment[1]
                ids[at : at + size] = number
                positions[at : at + size] = ramp[:size]
                at += size
            segments += row
            if at < end:
                ids[at:end] = positions[at:end] = 0
                segments.append((padding, 0, end - at))
                at = end
        for i, out in enumerate(fields):
            np.concatenate([arrays[i][start:stop] for arrays, start, stop in segments], out=out, casting="unsafe")
        return outs


def _check_int64(arrays: Sequence[NDArray[np.uint64]]) -> None:
    if (largest := max(int(array.max(initial=0)) for array in arrays)) >> 63:
        raise OverflowError(f"cannot pack {largest}, which does not fit in int64.")


class Packed(Block):
    def __init__(self, layout: Layout, rows: list[Row]) -> None:
        self.layout, self.rows = layout, rows

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Index) -> "Packed":
        return Packed(self.layout, Objects(self.rows)[index].items)

    def load(self, allocate: Allocator = heap) -> Objects:
        rows, step = [], _TOKENS_TOGETHER // self.layout.length + 1
        for start in range(0, len(self), step):
            batch = self.layout.render(self.rows[start : start + step], heap)
            columns = [list(map(torch.from_numpy, out.numpy())) for out in batch.values()]
            rows += tree.assemble(dict.fromkeys(batch), columns)
        return Objects(rows)

    def batches(self, bounds: Sequence[int], allocate: Allocator) -> list[Any]:
        return [self.layout.render(self.rows[a:b], allocate) for a, b in pairwise(bounds)]

    @property
    def nbytes(self) -> int:
        return len(self) and len(self) * sum(array.nbytes for array in self.layout.padding)

    @property
    def loaded_nbytes(self) -> int:
        return self.nbytes + 8 * len(ADDED) * self.layout.length * len(self)

    @property
    def kind(self) -> Hashable:
        return self.layout

    def joined(self, blocks: Sequence["Packed"]) -> "Packed":
        return Packed(self.layout, list(chain.from_iterable(block.rows for block in blocks)))

    def __reduce__(self) -> tuple[Any, ...]:
        return self.load().__reduce__()  # Or each row would take the whole of its documents along.
