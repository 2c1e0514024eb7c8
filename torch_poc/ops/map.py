"""map: a function of each element."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch_poc.core.block import Indices
from torch_poc.ops.elementwise import Elementwise


@dataclass(frozen=True, eq=False, repr=False)
class Map(Elementwise):
    name = "map"
    fn: Callable[[Any], Any]

    @property
    def user_function(self) -> object:
        return self.fn

    def calls(self, items: list[Any], positions: Indices, seed: int) -> Iterator[Any]:
        return map(self.fn, items)
