"""One pass over a pipeline: its cursors and pools, and the consumer's exact place in it."""

from collections.abc import Callable, Iterator
from operator import length_hint
from typing import Any

from torch_poc.core.block import EMPTY, Objects
from torch_poc.core.checkpoint import Position
from torch_poc.core.cursor import Buffer, Pacer, State, ahead
from torch_poc.core.node import UNKNOWN, Node
from torch_poc.iterator.even import Even, check_flags
from torch_poc.iterator.plan import Plan
from torch_poc.runtime.pool import ProcessPool
from torch_poc.runtime.shared import on_release
from torch_poc.runtime.streams import Handover

NOTHING: Iterator[Any] = iter(())


class Pass:
    def __init__(self, plan: Plan, pools: dict[Node, ProcessPool], start: Position, *, wrap: Any = None) -> None:
        self.start, self._distributed = start, plan.distribute is not None
        self.run = plan.run(start, pools)
        self.run.wrap = wrap
        try:
            if plan.distribute is not None and plan.flags:
                check_flags(plan.source, plan.distribute)
            self._buffer = Buffer(plan.open(self.run, start))
        except BaseException:
            plan.stop_pools(pools)
            raise
        if isinstance(even := self._buffer.input, Even):
            even.agreed = max(even.agreed, start.agreed)
        self.close = on_release(self, _close, self._buffer, plan, pools, at_exit=True)
        self.ended = False
        self._pacer = Pacer()
        device = plan.node.device
        self._handover = Handover(device) if device is not None and device.type == "cuda" else None
        self._loaded: Objects = EMPTY
        self._faults: list[int] = []
        # A mixture that is given no state starts from the run's log, which moves on.
        mark = start.state if plan.mixture is None else self._buffer.state()
        self._place: tuple[State, int, int, Iterator[Any]] = (mark, start.received, 0, NOTHING)
        """The state and the count before the loaded elements, how many of them were offered, and those not taken."""
        self._finish: Callable[[], None] | None = None
        self._length = UNKNOWN

    def when_finished(self, finish: Callable[[], None], length: int) -> None:
        """Call `finish` at the end, or before with the last of `length` elements: trainers ask no further."""
        self._finish, self._length = finish, length

    def position(self) -> Position:
        (mark, count, offered, ready), run = self._place, self.run
        taken = offered - length_hint(ready)
        return self.start._replace(
            state=ahead(mark, taken),
            received=count + taken,
            agreed=getattr(self._buffer.input, "agreed", 0),
            witnesses=run.witnesses.copy(),
            mixtures=run.mixtures.copy(),
            ignored=run.ignored,
        )

    def advance(self) -> Iterator[Any] | Exception:
        """The next elements, or the error that comes next. The end is no elements.

        If this raises, for Ctrl-C say, the cursors are in no known state, but `position()` still is exact.
        """
        mark, count, offered, _ = self._place
        if offered >= len(self._loaded):
            mark, count, offered = self._load(), count + offered, 0
        stop, last = self._faults[-1] if self._faults else len(self._loaded), self._length - 1 - count
        if self._finish is not None and (self.ended or offered == last):
            finish, self._finish = self._finish, None
            finish()
        if self._faults and stop == offered:
            self._place = mark, count, offered + 1, NOTHING
            return self._loaded.failures[self._faults.pop()].error
        stop = last if offered < last < stop else stop
        ready = iter(self._loaded.items[offered:stop])
        self._place = mark, count, stop, ready
        return ready

    def _load(self) -> State:
        buffer, self._loaded = self._buffer, EMPTY
        mark, handover = buffer.state(), self._handover
        if handover is not None:
            handover.before()
        self.run.turn += 1
        if not buffer.left:
            buffer.hold(mark, self._pacer.read(buffer.input))
        self.run.turn += 1
        if buffer.left:
            self._loaded = buffer.read(1 if handover or buffer.block.singly else buffer.loadable()).load()
            if handover is not None:
                handover.after(self._loaded.items)
            self._faults = sorted(self._loaded.failures, reverse=True)
        else:
            self.ended = True
            mark = buffer.state() if self._distributed else mark  # Past the last round, which other ranks had.
            self.close()
        return mark


def _close(buffer: Buffer, plan: Plan, pools: dict[Node, ProcessPool]) -> None:
    plan.stop_pools(pools)  # First, so that no thread is left waiting for a worker.
    buffer.close()
    buffer.hold(None, EMPTY)
