"""from_sequence: the items of anything with `__len__` and `__getitem__`."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch_poc.core.block import Indices
from torch_poc.core.node import NEUTRAL
from torch_poc.ops.elementwise import Elementwise


@dataclass(frozen=True, eq=False, repr=False)
class FromSequence(Elementwise):
    """Its input is the range of indices. `__getitem__` is a user's code, so it runs wherever a `map` would."""

    name = "from_sequence"
    sequence: Any = field(metadata=NEUTRAL)

    @property
    def user_function(self) -> object:
        return self.sequence

    def calls(self, items: list[Any], positions: Indices, seed: int) -> Iterator[Any]:
        return map(self.sequence.__getitem__, items)
