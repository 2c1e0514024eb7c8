"""take and skip: evenly spaced parts of a stream."""

from dataclasses import dataclass

from torch_poc.core.context import Context
from torch_poc.core.cursor import Cursor, State
from torch_poc.core.node import INFINITE, UNKNOWN, Node, Step
from torch_poc.core.selection import ALL, ENDLESS, Selection
from torch_poc.ops.repeat import Repeat
from torch_poc.ops.shuffle import Shuffle


@dataclass(frozen=True, eq=False, repr=False)
class Slice(Step):
    """Defines `part`, and hands it down to its input. It has no cursor of its own."""

    moves_only = keeps_elements = True

    def part(self) -> Selection:
        raise NotImplementedError

    @property
    def indexable(self) -> bool:
        return self.input.indexable

    def cardinality(self) -> int:
        length, part = self.input.cardinality(), self.part()
        if length >= 0:
            return part.count(length)
        if part.size == 0 or (length == INFINITE and part.size != ENDLESS):
            return part.size
        return INFINITE if length == INFINITE else UNKNOWN

    def select(self, ctx: Context, state: State, selection: Selection) -> Cursor:
        return ctx.open(self.input, state, selection.within(self.part()))


@dataclass(frozen=True, eq=False, repr=False)
class Take(Slice):
    name = "take"
    count: int

    def part(self) -> Selection:
        return ALL if self.count == -1 else Selection(size=min(self.count, ENDLESS - 1))


@dataclass(frozen=True, eq=False, repr=False)
class Skip(Slice):
    name = "skip"
    count: int

    def __post_init__(self) -> None:
        if self.count > 0 and (shuffle := _one_pass_of_shuffle(self.input)):
            raise ValueError(
                f"skip({self.count}): {shuffle.label()} gives a new order each epoch, so what take() and skip() "
                "give of it overlaps, and validation data leaks into training. Use split(fractions, seed), or "
                "skip before shuffling, or say what you mean with shuffle(reshuffle_each_iteration=False or True)."
            )

    def part(self) -> Selection:
        return Selection(size=0) if self.count == -1 else Selection(start=min(self.count, ENDLESS))


def _one_pass_of_shuffle(node: Node) -> Node | None:
    if isinstance(node, Shuffle) and node.reshuffle_each_iteration is None:
        return node
    if isinstance(node, Repeat) and node.count != 1:
        return None
    return next(filter(None, map(_one_pass_of_shuffle, node.inputs)), None)
