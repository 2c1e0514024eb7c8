"""unbatch: the rows of each element."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from torch_poc.core import tree
from torch_poc.core.block import Block, Objects
from torch_poc.core.context import Context
from torch_poc.core.cursor import Cursor, State
from torch_poc.core.errors import Failure
from torch_poc.core.node import INFINITE, UNKNOWN, Node, Step
from torch_poc.core.ragged import Ragged
from torch_poc.core.spec import Spec
from torch_poc.ops.batch import Batch, Grouped
from torch_poc.ops.judging import Judging
from torch_poc.ops.window import Window
from torch_poc.ops.zip import Zip

_PYTHON_DTYPES = (torch.int64, torch.float64, torch.bool)


@dataclass(frozen=True, eq=False, repr=False)
class Unbatch(Step):
    name = "unbatch"

    def __post_init__(self) -> None:
        self.spec()

    def cardinality(self) -> int:
        length, (least, most) = self.input.cardinality(), _row_counts(self.input)
        if length == 0 or most == 0:
            return 0
        if length == INFINITE and least:
            return INFINITE
        return length * least if length > 0 and least == most else UNKNOWN

    def spec(self) -> Any:
        return None if (spec := self.input.spec()) is None else _row_spec(spec, ())

    def open(self, ctx: Context, state: State) -> Cursor:
        return _UnbatchCursor(self, ctx, state).resumed()


def _row_counts(node: Node) -> tuple[int, int | None]:
    """The fewest and the most rows that an element can have."""
    spec = node.spec()
    if not any(isinstance(part, Ragged) for part in _parts(spec)):
        for leaf in tree.leaves(spec):
            if leaf is not None and leaf.shape and leaf.shape[0] is not None:
                return leaf.shape[0], leaf.shape[0]
    if isinstance(node, Batch | Window):
        size = node.batch_size if isinstance(node, Batch) else node.size
        return size if node.drop_last else 1, size
    if isinstance(node, Grouped):
        return 1, None
    if not (node.keeps_elements or node.neutral or isinstance(node, Zip)):
        return 0, None
    counts = [_row_counts(input) for input in node.inputs]
    if isinstance(node, Zip):
        return max(counts, key=lambda pair: (pair[0] == pair[1], pair[0]))
    return counts[0] if len(set(counts)) == 1 else (min(least for least, _ in counts), None)


def _parts(value: Any) -> list[Any]:
    if isinstance(value, Ragged) or not tree.is_branch(type(value)):
        return [value]
    return [part for child in tree.children(value).values() for part in _parts(child)]


def _row_spec(spec: Any, path: tuple[Any, ...]) -> Any:
    if isinstance(spec, Ragged):
        return Spec(spec.values.shape and (None, *spec.values.shape[1:]), spec.values.dtype)
    if not isinstance(spec, Spec):
        return tree.rebuild(spec, [_row_spec(child, (*path, key)) for key, child in tree.children(spec).items()])
    if spec.shape == ():
        raise ValueError(f"unbatch: {tree.field_name(path)} is a scalar, and has no rows.")
    return Spec(spec.shape and spec.shape[1:], spec.dtype)


def rows_of(batch: Any, path: tuple[Any, ...] = ()) -> list[Any]:
    if isinstance(batch, torch.Tensor) and batch.ndim:
        return (
            batch.tolist() if batch.ndim == 1 and batch.dtype in _PYTHON_DTYPES and _plain(batch) else [*batch.unbind()]
        )
    if isinstance(batch, list | Ragged) or (isinstance(batch, np.ndarray) and batch.ndim):
        return list(batch)
    if not tree.is_branch(type(batch)):
        raise ValueError(f"{tree.field_name(path)} is a scalar or a {type(batch).__name__}, and has no rows.")
    columns = {key: rows_of(child, (*path, key)) for key, child in tree.children(batch).items()}
    if len(set(map(len, columns.values()))) != 1:
        found = {key: len(column) for key, column in columns.items()}
        raise ValueError(f"all fields must have the same number of rows, but {tree.field_name(path)} has {found}.")
    return tree.assemble(tree.rebuild(batch, [None] * len(columns)), list(columns.values()))


def _plain(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and not tensor.requires_grad


class _UnbatchCursor(Judging):
    most = 256

    def judge(self, block: Block, loaded: Objects) -> tuple[Block, bytes]:
        batches = self.call(rows_of, block, loaded)
        parts = [self._failed(rows) if type(rows) is Failure else rows for rows in batches.results()]
        rows: list[Any] = []
        for part in parts:
            rows += part
        return Objects.of(rows) if batches.failures else Objects(rows), np.array(list(map(len, parts))).tobytes()

    def _failed(self, failure: Failure) -> list[Failure]:
        """A failure for each row where their number is known, so that the length stays true."""
        least, most = _row_counts(self.step.input)
        failures = [replace(failure, salvage=None), *[replace(failure, count=0, salvage=None)] * least]
        return failures[: least if least == most else 1]
