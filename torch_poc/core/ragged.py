"""Ragged: rows of unequal lengths, without padding."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, pairwise
from typing import Any

import numpy as np
import torch

from torch_poc.core.collate import collate, heap


@dataclass(frozen=True, eq=False)
class Ragged:
    """Rows laid end to end in `values`. Row i starts at `offsets[i]`, and the last row runs to the end.

    That is what `torch.nn.EmbeddingBag` takes: `bag(ragged.values, ragged.offsets)`. As a dataclass it is a branch
    of an element's tree, so its tensors go to workers and devices like any others. `unbatch` gives its rows.

    Example:
        >>> ragged = tp.Ragged.from_rows([[1, 2], [], [3]])
        >>> ragged
        Ragged(values=tensor([1, 2, 3]), offsets=tensor([0, 2, 2]))
        >>> ragged[0], ragged.lengths
        (tensor([1, 2]), tensor([2, 0, 1]))
    """

    values: Any
    """A tensor, or a list where the values are no numbers."""
    offsets: Any
    """An int64 tensor with one entry for each row."""

    @classmethod
    def from_rows(cls, rows: Sequence[Any]) -> "Ragged":
        """From tensors, arrays or lists. It serves as a `collate_fn`."""
        offsets = torch.tensor([0, *accumulate(map(len, rows))][:-1], dtype=torch.int64)
        if rows and all(isinstance(row, torch.Tensor | np.ndarray) for row in rows):
            return cls(torch.cat([torch.as_tensor(row) for row in rows]), offsets)
        values = list(chain.from_iterable(rows))
        return cls(collate(values, heap) if values else offsets[:0].clone(), offsets)

    @property
    def lengths(self) -> torch.Tensor:
        return torch.diff(self.offsets, append=self.offsets.new_full((1,), len(self.values)))

    def __len__(self) -> int:
        return len(self.offsets)

    def __getitem__(self, row: int) -> Any:
        row = range(len(self))[row]
        bounds = [*self.offsets[row : row + 2].tolist(), len(self.values)]
        return self.values[bounds[0] : bounds[1]]

    def __iter__(self) -> Iterator[Any]:
        return (self.values[a:b] for a, b in pairwise([*self.offsets.tolist(), len(self.values)]))

    def to(self, device: Any, non_blocking: bool = False) -> "Ragged":
        """Both tensors on `device`."""
        values = self.values
        if isinstance(values, torch.Tensor):
            values = values.to(device=device, non_blocking=non_blocking)
        return Ragged(values, self.offsets.to(device=device, non_blocking=non_blocking))
