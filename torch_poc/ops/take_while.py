"""take_while: the elements before the first for which a predicate fails."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch_poc.core.block import Block, Objects
from torch_poc.core.context import Context
from torch_poc.core.cursor import CALL_BYTES, Cursor, State
from torch_poc.ops.filter import Uncounted
from torch_poc.ops.judging import Judging


@dataclass(frozen=True, eq=False, repr=False)
class TakeWhile(Uncounted):
    name = "take_while"
    predicate: Callable[[Any], Any]

    def open(self, ctx: Context, state: State) -> Cursor:
        inner, ended = state or (None, False)
        cursor = _TakeWhileCursor(self, ctx, inner)
        cursor.ended = ended
        return cursor.resumed()


class _TakeWhileCursor(Judging):
    step: TakeWhile
    most_bytes = CALL_BYTES

    def judge(self, block: Block, loaded: Objects) -> tuple[Block, bytes]:
        predicate, going = self.step.predicate, True

        def holds(item: Any) -> bool:
            nonlocal going  # The predicate never sees what follows the end.
            going = going and bool(predicate(item))
            return going

        verdicts = self.call(holds, block, loaded, watched=predicate)
        count = len(loaded) if going else verdicts.items.index(False)
        self.ended = not going
        return Objects(loaded.items, verdicts.failures)[:count], bytes(count) if going else bytes(count) + b"\1"

    def state(self) -> State:
        return super().state(), self.ended
