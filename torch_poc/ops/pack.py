"""pack: documents laid end to end in rows of one length."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np
import torch

from torch_poc.core import tree
from torch_poc.core.block import EMPTY, Block, Objects, failed, join
from torch_poc.core.context import Context
from torch_poc.core.cursor import Cursor, Overflow, Relay, State, ahead, read_fully
from torch_poc.core.errors import Failure
from torch_poc.core.spec import Spec
from torch_poc.ops.elementwise import MOST_CALLS
from torch_poc.ops.filter import Uncounted
from torch_poc.ops.judging import Judging, resume
from torch_poc.ops.packed import ADDED, BARE, Document, Layout, Packed, Row

Method: TypeAlias = Literal["concatenate", "first_fit"]
Overlong: TypeAlias = Literal["split", "truncate", "drop", "error"]


@dataclass(frozen=True, eq=False, repr=False)
class Pack(Uncounted):
    name = "pack"
    length: int
    method: Method = "concatenate"
    overlong: Overlong = "split"
    padding_values: Any = None
    max_segments: int | None = None
    buffer_size: int = 1000
    drop_last: bool = False

    def spec(self) -> Any:
        if (spec := self.input.spec()) is None:
            return None

        def packed(leaf: Spec) -> Spec:
            dtype = leaf.dtype
            whole = isinstance(dtype, torch.dtype) and not (dtype.is_floating_point or dtype.is_complex)
            shape = (self.length, *leaf.shape[1:]) if leaf.shape else None
            return Spec(shape, torch.int64 if whole and dtype is not torch.bool else dtype)

        fields = tree.map_leaves(packed, spec if isinstance(spec, dict) else {BARE: spec})
        return fields | dict.fromkeys(ADDED, Spec((self.length,), torch.int64))

    def open(self, ctx: Context, state: State) -> Cursor:
        inner, offset = state or (None, 0)
        documents = resume(lambda state: _Documents(self, ctx, state), inner)
        return Overflow((_Concatenating if self.method == "concatenate" else _FirstFit)(self, documents, offset))


class _Documents(Judging):
    """Yields a `Document` for each element. The first that has tokens decides the layout."""

    step: Pack

    def __init__(self, step: Pack, ctx: Context, state: State) -> None:
        inner, fields = state or (None, None)
        super().__init__(step, ctx, inner)
        self.layout = Layout(step.length, step.padding_values, fields)

    def _ruled(self, document: Document) -> Document:
        size, arrays = document
        length, rule = self.step.length, self.step.overlong
        if size > length and rule == "error":
            raise ValueError(
                f"a document has {size} tokens, and a row only {length}. Say what to do with it: "
                'overlong="split", "truncate" or "drop".'
            )
        return document if size <= length else (length if rule == "truncate" else 0, arrays)

    def look(self, block: Block) -> tuple[Block, bytes, int]:
        loaded = block.borrowed()  # Rows are copied from them.
        return *self.judge(block, loaded), loaded.nbytes

    def judge(self, block: Block, loaded: Objects) -> tuple[Block, bytes]:
        rule = None if self.step.overlong == "split" else self._ruled
        documents = self.call(self.layout.document, block, loaded, rule)
        return documents, np.array([d[0] if d else -1 for d in documents.items], np.int64).tobytes()

    def state(self) -> State:
        return super().state(), self.layout.fields


class _Packing(Relay):
    def __init__(self, step: Pack, input: Overflow, offset: int) -> None:
        self.step, self.input, self.offset = step, input, offset
        self.layout: Layout = input.input.layout  # type: ignore[attr-defined]
        self.most = step.max_segments or step.length
        self.row: Row = []
        self.origin: State = None
        """The input's position before the first document of the unfinished `row`."""

    def block_of(self, rows: list[Any]) -> Block:
        if Failure not in set(map(type, rows)):
            return Packed(self.layout, rows)
        return join([failed(row) if type(row) is Failure else Packed(self.layout, [row]) for row in rows])

    def state(self) -> State:
        return (self.origin, self.row[0][1]) if self.row else (self.input.state(), self.offset)


class _Concatenating(_Packing):
    """A failure ends the row before it, so that it comes after all that precedes it."""

    def read(self, n: int) -> Block:
        rows: list[Any] = []
        while not rows:
            mark = self.input.state()
            if not (block := self.input.read(MOST_CALLS)):
                last, self.row = self.row, []
                return self.block_of([last]) if last and not self.step.drop_last else EMPTY
            rows = self._cut(mark, block.load().results())
        return self.block_of(rows)

    def _cut(self, mark: State, documents: list[Any]) -> list[Any]:
        length, most, row, start, first = self.step.length, self.most, self.row, self.offset, None
        rows: list[Any] = []
        room = length - sum([stop - start for _, start, stop in row])
        for i, document in enumerate(documents):
            if type(document) is Failure:
                rows += [row, document] if row else [document]
                row, room = [], length
                continue
            size, arrays = document
            while start < size:
                if not row:
                    first = i
                stop = size if size - start < room else start + room
                row.append((arrays, start, stop))
                room -= stop - start
                start = stop
                if not room or len(row) == most:
                    rows.append(row)
                    row, room = [], length
            start = 0
        self.row, self.offset = row, 0
        if first is not None:
            self.origin = ahead(mark, first)
        return rows


class _FirstFit(_Packing):
    """Packs each run of `buffer_size` documents on its own. A run's failures follow its rows."""

    def read(self, n: int) -> Block:
        while run := read_fully(self.input, self.step.buffer_size).load():
            pieces = list(_pieces([document for document in run.items if document], self.step.length))
            rows = first_fit(pieces, self.step.length, self.most)
            if rows or run.failures:
                return self.block_of([*rows, *[run.failures[i] for i in sorted(run.failures)]])
        return EMPTY


def _pieces(documents: Sequence[Document], length: int) -> Iterator[tuple[Any, int, int]]:
    for size, arrays in documents:
        start = 0
        while size - start > length:
            yield arrays, start, (start := start + length)
        if size:
            yield arrays, start, size


def first_fit(pieces: Row, length: int, most: int) -> list[Row]:
    """Put each piece into the first row that has room for it."""
    # A heap-shaped tree: each entry is the most room of any row below it. Any two rows hold more than `length`
    # between them, unless one has `most` pieces, and that bounds their number.
    needed = 2 * sum([stop - start for _, start, stop in pieces]) // length + len(pieces) // most + 1
    leaves = 1 << needed.bit_length()
    room = [length] * (2 * leaves)
    rows: list[Row] = [[] for _ in range(needed)]
    for piece in pieces:
        size, i = piece[2] - piece[1], 1
        while i < leaves:
            i += i
            if room[i] < size:
                i += 1
        (row := rows[i - leaves]).append(piece)
        left = room[i] = 0 if len(row) == most else room[i] - size
        while i > 1:
            if room[i ^ 1] > left:
                left = room[i ^ 1]
            i >>= 1
            if room[i] == left:
                break
            room[i] = left
    return [row for row in rows if row]
