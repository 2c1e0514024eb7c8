"""ignore_errors: drops the failures that are damage, and counts and logs them."""

import logging
from dataclasses import dataclass, field
from typing import Any

from torch_poc.core.block import Block, Objects
from torch_poc.core.context import Context
from torch_poc.core.cursor import Cursor, Loading, Relay, State
from torch_poc.core.errors import Failure
from torch_poc.core.node import NEUTRAL, UNKNOWN, Node, Step
from torch_poc.ops.batch import Batch
from torch_poc.ops.elementwise import Elementwise

log = logging.getLogger("torch_poc")


@dataclass(frozen=True, eq=False, repr=False)
class IgnoreErrors(Step):
    name = "ignore_errors"
    log_warning: bool = field(default=True, metadata=NEUTRAL)

    def cardinality(self) -> int:
        return 0 if self.input.cardinality() == 0 else UNKNOWN

    def open(self, ctx: Context, state: State) -> Cursor:
        return _IgnoreCursor(self, ctx, Loading(ctx._replace(decides=True).open(self.input, state and state[0])))


def _salvageable(node: Node) -> bool:
    """Whether what is left of a failed batch has been through every step that the good batches have."""
    while isinstance(node, Step) and (node.keeps_elements or isinstance(node, Elementwise)):
        node = node.input
    return isinstance(node, Batch)


class _IgnoreCursor(Relay):
    input: Loading

    def __init__(self, step: IgnoreErrors, ctx: Context, input: Loading) -> None:
        self.step, self.run, self.input = step, ctx.run, input
        self.salvage = _salvageable(step.input)

    def read(self, n: int) -> Block:
        while (block := self.input.read(n)).failures:
            if kept := [rest for result in block.results() for rest in self._rest(result)]:
                return Objects.of(kept)
        return block

    def _rest(self, result: Any) -> list[Any]:
        if not isinstance(result, Failure) or not result.damage:
            return [result]
        before = self.run.ignored
        self.run.ignored += result.count
        # Each of the first ten, and then ever more rarely, so that a bad shard does not flood the log.
        if self.step.log_warning and (before < 10 or before.bit_length() < self.run.ignored.bit_length()):
            error = result.error
            where = "".join(f"; {note}" for note in getattr(error, "__notes__", ()))
            log.warning(
                "ignore_errors has dropped %d so far. %s: %s%s", self.run.ignored, type(error).__name__, error, where
            )
        return self._rest(result.salvage()) if self.salvage and result.salvage else []

    def state(self) -> State:
        return (self.input.state(),)
