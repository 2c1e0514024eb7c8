"""The mask that tells samples from the padding that evens the ranks out."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from torch_poc.core import tree
from torch_poc.core.block import Block, Indices
from torch_poc.core.node import Node
from torch_poc.core.ragged import Ragged
from torch_poc.core.spec import Spec
from torch_poc.ops.batch import Batch, Grouped
from torch_poc.ops.elementwise import Elementwise
from torch_poc.ops.interleave import Interleave
from torch_poc.ops.pack import Pack
from torch_poc.ops.range import Range
from torch_poc.ops.unbatch import Unbatch

PADDING = -1
"""The position that padding has."""


@dataclass(frozen=True, eq=False, repr=False)
class Mask(Elementwise):
    """The work that `distribute` leaves pending on its elements. It stands in no pipeline, and travels with blocks."""

    name = "distribute"
    mask_key: str
    _batched: bool
    _target: torch.device | None

    @classmethod
    def over(cls, node: Node, key: str) -> "Mask":
        return cls(Range(0, 0, 1), key, _yields_batches(node), node.device)

    def added(self, block: Block, positions: Indices) -> Block:
        return self.pending(0, block, positions) if block else block

    def calls(self, items: list[Any], positions: Indices, seed: int) -> Iterator[Any]:
        return map(self._masked, items, (positions != PADDING).tolist())

    def _masked(self, element: Any, real: bool) -> Any:
        element = self._with_room(element)
        element[self.mask_key] = (
            torch.full((_rows(element),), real, device=self._target or "cpu") if self._batched else real
        )
        return element

    def spec_of(self, spec: Any) -> Any:
        mask = Spec((None,) if self._batched else (), torch.bool)
        return None if spec is None else {**self._with_room(spec), self.mask_key: mask}

    def _with_room(self, element: Any) -> Any:
        if not isinstance(element, Mapping):
            raise TypeError('distribute: mask_key needs elements that are dicts. Map to one, such as {"x": x}, first.')
        if self.mask_key in element:
            raise ValueError(f"distribute: the elements have a field {self.mask_key!r}. Choose another mask_key.")
        return tree.rebuild(element, list(element.values()))


def _yields_batches(node: Node) -> bool:
    if isinstance(node, Batch | Grouped):
        return True
    return not isinstance(node, Unbatch | Interleave | Pack) and any(map(_yields_batches, node.inputs))


def _rows(batch: Any) -> int:
    if len(lengths := _lengths(batch)) != 1:
        raise ValueError(
            f"distribute: mask_key cannot tell how many samples a batch has whose fields have the lengths "
            f"{sorted(lengths)}. Put distribute before batch, and collate the mask like any other field."
        )
    return lengths.pop()


def _lengths(value: Any) -> set[int]:
    if isinstance(value, list | Ragged) or (isinstance(value, torch.Tensor | np.ndarray) and value.ndim):
        return {len(value)}
    return set().union(*map(_lengths, tree.children(value).values())) if tree.is_branch(type(value)) else set()
