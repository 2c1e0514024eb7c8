"""One pass over a pipeline: its cursors and pools, and the consumer's exact place in it."""

from collections.abc import Iterator
from operator import length_hint
from typing import Any

from torch_poc.core.block import EMPTY, Objects
from torch_poc.core.checkpoint import Position
from torch_poc.core.context import Context, Run
from torch_poc.core.cursor import Buffer, Pacer, State, ahead
from torch_poc.core.node import Node
from torch_poc.core.selection import ALL, Selection
from torch_poc.iterator.plan import Plan
from torch_poc.runtime.pool import ProcessPool
from torch_poc.runtime.shared import on_release

NOTHING: Iterator[Any] = iter(())


class Pass:
    def __init__(self, plan: Plan, pools: dict[Node, ProcessPool], start: Position, *, wrap: Any = None) -> None:
        self.start = start
        worker, workers = start.share
        witnesses = {place: (seen, checksum) for place, (seen, checksum) in start.witnesses.items()}
        self.run = Run(start.seed, start.epoch, plan.owner, workers > 1, witnesses, pools, ignored=start.ignored)
        self.run.wrap = wrap
        try:
            share = Selection(worker, workers) if workers > 1 else ALL
            self._buffer = Buffer(Context(self.run).open(plan.node, start.state, share))
        except BaseException:
            plan.stop_pools(pools)
            raise
        self.close = on_release(self, _close, self._buffer, plan, pools, at_exit=True)
        self.ended = False
        self._pacer = Pacer()
        self._loaded: Objects = EMPTY
        self._faults: list[int] = []
        self._place: tuple[State, int, Iterator[Any]] = (start.state, 0, NOTHING)
        """The state before the loaded elements, how many of them were offered, and those not yet taken."""

    def position(self) -> Position:
        mark, offered, ready = self._place
        state = ahead(mark, offered - length_hint(ready))
        return self.start._replace(state=state, witnesses=self.run.witnesses.copy(), ignored=self.run.ignored)

    def advance(self) -> Iterator[Any] | Exception:
        """The next elements, or the error that comes next. The end is no elements.

        If this raises, for Ctrl-C say, the cursors are in no known state, but `position()` still is exact.
        """
        mark, offered, _ = self._place
        if offered >= len(self._loaded):
            mark, offered = self._load(), 0
        if self._faults and self._faults[-1] == offered:
            self._place = mark, offered + 1, NOTHING
            return self._loaded.failures[self._faults.pop()].error
        stop = self._faults[-1] if self._faults else len(self._loaded)
        ready = iter(self._loaded.items[offered:stop])
        self._place = mark, stop, ready
        return ready

    def _load(self) -> State:
        buffer, self._loaded = self._buffer, EMPTY
        mark = buffer.state()
        if not buffer.left:
            buffer.hold(mark, self._pacer.read(buffer.input))
        if buffer.left:
            self._loaded = buffer.read(1 if buffer.block.singly else buffer.loadable()).load()
            self._faults = sorted(self._loaded.failures, reverse=True)
        else:
            self.ended = True
            self.close()
        return mark


def _close(buffer: Buffer, plan: Plan, pools: dict[Node, ProcessPool]) -> None:
    plan.stop_pools(pools)  # First, so that no thread is left waiting for a worker.
    buffer.close()
    buffer.hold(None, EMPTY)
