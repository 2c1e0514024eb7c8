"""Stands between each cursor and its reader. It hands on the very blocks that it gets, so no fast path is lost."""

from threading import get_ident
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from torch_poc.core.block import Block, Objects
from torch_poc.core.cursor import Cursor, State
from torch_poc.core.node import Node
from torch_poc.ops.prefetch import ReadAhead, Transparent
from torch_poc.profile.spans import Span, here, timed
from torch_poc.profile.stages import Stage, nesting

if TYPE_CHECKING:
    from torch_poc.profile.recorder import Recorder

handed: "WeakKeyDictionary[Block, Stage]" = WeakKeyDictionary()
"""The blocks that a stage may load on a thread of its own, where no span says whom that thread works for."""


class Watched(Cursor):
    def __init__(self, recorder: "Recorder", node: Node, cursor: Cursor) -> None:
        self._recorder, self._node, self._cursor = recorder, node, cursor
        self._stage: Stage | None = None

    def _span(self) -> Span | None:
        """Where a call counts. None once the profile has ended, and while the node is unknown."""
        if not self._recorder.open:
            return None
        stage, outer = self._stage or self._find_stage(), here.span
        if stage is None:
            return None
        assert stage.reader is not None
        return (outer or stage.reader.lane(get_ident())).child(stage, stage)

    def _find_stage(self) -> Stage | None:
        stage = self._recorder.loop.stages.get(self._node)
        # Nodes that a step has made as it runs are known from the first read, which comes to the last of them.
        if stage is None and (span := here.span) is not None and span.stage.node is not None:
            stage = span.stage.adopt(self._node)
        if stage is not None:
            self._stage = stage
            self._queued = isinstance(self._cursor, ReadAhead)
            self._handed = isinstance(stage.reader.node, Transparent)  # type: ignore[union-attr]
        return stage

    def read(self, n: int) -> Block:
        cursor: Any = self._cursor
        if (span := self._span()) is None:
            return self._cursor.read(n)
        stage = span.stage
        if self._queued and not cursor.left and cursor.input.begun:
            stage.fullness += cursor.input.fullness()
            stage.looks += 1
        block = timed(span, self._cursor.read, n)
        if span.outer.key is not stage:  # type: ignore[union-attr]  # A selection opens its own node once more.
            stage.elements += len(block)
            stage.reads += 1
            if type(block) not in stage.nesting or not stage.reads & (stage.reads - 1):
                stage.nesting = stage.nesting | nesting(block)
            if self._handed and not isinstance(block, Objects):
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
