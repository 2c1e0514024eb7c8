"""repeat: several passes over the input, each with its own random orders."""

from dataclasses import dataclass

from torch_poc.core.block import EMPTY, Block, failed
from torch_poc.core.context import Context
from torch_poc.core.cursor import Cursor, Relay, State
from torch_poc.core.errors import Failure
from torch_poc.core.node import INFINITE, Step
from torch_poc.core.selection import ALL, ENDLESS
from torch_poc.ops.indexed import Indexed, IndexedCursor

_MOST_EMPTY_PASSES = 1000


@dataclass(frozen=True, eq=False, repr=False)
class Repeat(Step):
    name = "repeat"
    moves_only = keeps_elements = True
    count: int | None = None

    def cardinality(self) -> int:
        length = self.input.cardinality()
        if length == 0 or self.count == 0:
            return 0
        if self.count is None:
            return INFINITE
        return length * self.count if length > 0 else length

    def open(self, ctx: Context, state: State) -> Cursor:
        total, source = self.cardinality(), self.input
        if total == 0 or (isinstance(source, Indexed) and type(source).select is Indexed.select):
            # Every pass of a bare source is the same, so one block may span many.
            length = source.cardinality()
            size = ENDLESS if total == INFINITE else total
            return IndexedCursor(lambda positions: source.gather(positions % length), ALL, size, state or 0)  # type: ignore[attr-defined]
        return _RepeatCursor(self, ctx, *(state or (0, -1, None)))


class _RepeatCursor(Relay):
    def __init__(self, step: Repeat, ctx: Context, number: int, last: int, state: State) -> None:
        self.step, self.ctx, self.number = step, ctx, number
        self.last = last
        """The last pass that had an element; -1 if none had."""
        self.length = step.input.cardinality()
        self.input = self._open(state)

    def _open(self, state: State) -> Cursor:
        return self.ctx._replace(passes=(*self.ctx.passes, self.number)).open(self.step.input, state)

    def _advance(self, passes: int = 1) -> bool:
        if self.step.count is not None and self.number + passes >= self.step.count:
            return False
        self.input.close()
        self.number += passes
        self.last += passes - 1
        self.input = self._open(None)
        return True

    def _barren(self) -> bool:
        """Whether an endless repeat gives up. An input that has had elements may be empty by chance."""
        return self.step.count is None and (self.last < 0 or self.number - self.last >= _MOST_EMPTY_PASSES)

    def read(self, n: int) -> Block:
        while not (block := self.input.read(n)):
            if self._barren():
                message = "repeat(): the input has no elements, so it cannot be repeated for ever."
                return failed(Failure(ValueError(message), damage=False))
            if not self._advance():
                return EMPTY
        self.last = self.number
        return block

    def skip(self, n: int) -> int:
        left = n
        while left:
            skipped = self.input.skip(left)
            left -= skipped
            self.last = self.number if skipped else self.last
            if left and self._barren():
                return n  # All that follows is the failure above.
            if left:
                whole = left // self.length if self.length > 0 else 0
                if self.step.count is not None:
                    whole = max(0, min(whole, self.step.count - self.number - 2))
                if not self._advance(1 + whole):
                    break
                left -= whole * self.length
        return n - left

    def state(self) -> State:
        return self.number, self.last, self.input.state()
