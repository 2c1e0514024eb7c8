"""Cuts and joins batches that are already stacked. A leaf that does not have one entry a row is kept as it is."""

from collections.abc import Collection, Sequence
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch

from torch_poc.core import tree
from torch_poc.core.ragged import Ragged


class Piece(NamedTuple):
    """The rows from `start` up to `stop` of a batch of `size`."""

    batch: Any
    size: int
    start: int
    stop: int


def row_count(batch: Any) -> int | None:
    """The length of the first leaf that has rows."""
    if isinstance(batch, list | Ragged) or getattr(batch, "ndim", 0) > 0:
        return len(batch)
    children = tree.children(batch).values() if tree.is_branch(type(batch)) else ()
    return next((count for count in map(row_count, children) if count is not None), None)


def joined_rows(pieces: Sequence[Piece]) -> Any:
    """One batch, in memory of its own."""
    first = pieces[0].batch
    if tree.is_branch(type(first)) and not isinstance(first, Ragged):
        columns = [[p._replace(batch=tree.children(p.batch)[key]) for p in pieces] for key in tree.children(first)]
        return tree.rebuild(first, [joined_rows(column) for column in columns])
    if any(row_count(piece.batch) != piece.size for piece in pieces):
        return first
    if isinstance(first, Ragged):
        return _joined_ragged(pieces)
    return _concatenated([batch[start:stop] for batch, _, start, stop in pieces])


def without_rows(batch: Any, rows: Collection[int], size: int) -> Any:
    if not rows:
        return batch
    spans = [(after + 1, before) for after, before in pairwise([-1, *sorted(rows), size]) if after + 1 < before]
    return joined_rows([Piece(batch, size, *span) for span in spans or [(0, 0)]])


def _joined_ragged(pieces: Sequence[Piece]) -> Ragged:
    values, lengths = [], []
    for ragged, _, start, stop in pieces:
        bounds = [*ragged.offsets.tolist(), len(ragged.values)]
        values.append(ragged.values[bounds[start] : bounds[stop]])
        lengths.append(ragged.lengths[start:stop])
    each = torch.cat(lengths)
    return Ragged(_concatenated(values), each.cumsum(0) - each)


def _concatenated(parts: list[Any]) -> Any:
    if any(isinstance(part, list) for part in parts):  # A column with a None is a list in that batch alone.
        return list(chain.from_iterable(p.tolist() if getattr(p, "ndim", 0) == 1 else p for p in parts))
    return np.concatenate(parts) if isinstance(parts[0], np.ndarray) else torch.cat(parts)
