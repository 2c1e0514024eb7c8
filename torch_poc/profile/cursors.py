"""Stands between each cursor and its reader. It hands on the very blocks that it gets, so no fast path is lost."""

from threading import get_ident
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from torch_poc.core.block import Block, Objects
from torch_poc.core.cursor import Cursor, State
from torch_poc.core.node import Node
from torch_poc.ops.prefetch import ReadAhead
from torch_poc.profile.spans import Span, here, timed
from torch_poc.profile.stages import Stage, nesting

if TYPE_CHECKING:
    from torch_poc.profile.recorder import Recorder

handed: "WeakKeyDictionary[Block, Stage]" = WeakKeyDictionary()
"""The blocks that a stage may load on a thread of its own, where no span says whom that thread works for."""
_NOWHERE = Span(None, None, {}, Span(None, None, {}))


class Watched(Cursor):
    def __init__(self, recorder: "Recorder", node: Node, cursor: Cursor) -> None:
        self._recorder, self._node, self._cursor = recorder, node, cursor
        self._last: Any = _NOWHERE
        """The span of the last call, which is nearly always that of the next."""

    def _span(self) -> Span | None:
        """Where a call counts. None once the profile has ended, and while the node is unknown."""
        outer = here.span
        stage: Any = self._last.stage or self._recorder.loop.stages.get(self._node)
        # Nodes that a step has made as it runs are known from the first read, which comes to the last of them.
        if stage is None and outer is not None and outer.stage.node is not None:
            stage = outer.stage.adopt(self._node)
        if stage is None or not self._recorder.open:
            return None
        self._last = span = (outer or stage.reader.lane(get_ident())).child(stage, stage)
        return span

    def read(self, n: int) -> Block:
        cursor, span = self._cursor, self._last
        if not (span.outer is here.span and self._recorder.open) and (span := self._span()) is None:
            return cursor.read(n)
        stage = span.stage
        if stage.queues and isinstance(cursor, ReadAhead) and not cursor.left:
            _look_at(cursor.input, stage)
        block = timed(span, cursor.read, n)
        if span.outer.key is not stage:  # A selection opens its own node once more.
            stage.elements += len(block)
            stage.reads = reads = stage.reads + 1
            if not reads & (reads - 1) or type(block) not in stage.nesting:
                stage.nesting = stage.nesting | nesting(block)
            if stage.reader.queues and type(block) is not Objects:
                handed[block] = stage.reader
        return block

    def skip(self, n: int) -> int:
        span = self._span()
        return self._cursor.skip(n) if span is None else timed(span, self._cursor.skip, n)

    def state(self) -> State:
        return self._cursor.state()

    def close(self) -> None:
        self._cursor.close()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cursor, name)


def _look_at(queue: Any, stage: Stage) -> None:
    if queue.begun:
        stage.fullness += queue.fullness()
        stage.looks += 1
