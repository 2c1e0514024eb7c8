"""The base of sources whose elements can be fetched by position."""

from collections.abc import Callable
from dataclasses import dataclass

from torch_poc.core.block import EMPTY, Block, Indices
from torch_poc.core.context import Context
from torch_poc.core.cursor import BLOCK_ELEMENTS, Cursor, State
from torch_poc.core.node import Node
from torch_poc.core.selection import Selection


@dataclass(frozen=True, eq=False, repr=False)
class Indexed(Node):
    """A source that defines `cardinality` and `gather`. Its position is a count."""

    def gather(self, positions: Indices) -> Block:
        raise NotImplementedError

    @property
    def indexable(self) -> bool:
        return True

    def select(self, ctx: Context, state: State, selection: Selection) -> Cursor:
        return IndexedCursor(self.gather, selection, selection.count(self.cardinality()), state or 0)


class IndexedCursor(Cursor):
    def __init__(self, gather: Callable[[Indices], Block], selection: Selection, size: int, position: int) -> None:
        self.gather, self.selection, self.size, self.position = gather, selection, size, position

    def read(self, n: int) -> Block:
        first = self.position
        n = self.skip(min(n, BLOCK_ELEMENTS))
        return self.gather(self.selection.indices(first, n)) if n else EMPTY

    def skip(self, n: int) -> int:
        n = min(n, self.size - self.position)
        self.position += n
        return n

    def state(self) -> State:
        return self.position
