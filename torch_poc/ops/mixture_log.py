"""Notes how far a mixture of named sources has been read, so that a changed pipeline can go on from there."""

from dataclasses import dataclass

from torch_poc.core.block import Block, Indices, Objects
from torch_poc.core.context import Context
from torch_poc.core.cursor import Cursor, Relay, State
from torch_poc.core.node import Step
from torch_poc.ops.indexed import Indexed

MIXTURE = "tp.mixture"
"""Marks, in a state, a lane's name and its mixture's state."""


@dataclass(frozen=True, eq=False, repr=False)
class MixtureLog(Step):
    """A plan puts it after the mixture. Without a state of its own, it starts where the run's log says."""

    name = "sources"
    neutral = moves_only = keeps_elements = True

    def open(self, ctx: Context, state: State) -> Cursor:
        lane, log = str(ctx.key[-1] if ctx.key else 0), ctx.run.mixtures
        return _Logging(ctx.open(self.input, state[MIXTURE][1] if state else log.get(lane)), lane, log)


class _Logging(Relay):
    def __init__(self, input: Cursor, lane: str, log: dict[str, State]) -> None:
        self.input, self.lane, self.log = input, lane, log

    def read(self, n: int) -> Block:
        block = self.input.read(n)
        self._note()
        return block

    def skip(self, n: int) -> int:
        skipped = self.input.skip(n)
        self._note()
        return skipped

    def _note(self) -> None:
        state = self.input.state()
        if state[0] >= self.log.get(self.lane, (0,))[0]:  # Its draws. A restore goes over old ground first.
            self.log[self.lane] = state

    def state(self) -> State:
        return {MIXTURE: (self.lane, self.input.state())}


@dataclass(frozen=True, eq=False, repr=False)
class Gone(Indexed):
    """Takes a former source's turns while the old mixture's last draws are made again."""

    name = "gone"
    length: int
    former: str

    @property
    def fingerprint(self) -> str:
        return self.former

    def cardinality(self) -> int:
        return self.length

    def gather(self, positions: Indices) -> Block:
        return Objects([None] * len(positions))
