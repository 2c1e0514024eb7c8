"""Reads, on a restore, the elements at some earlier positions of an input."""

from collections.abc import Callable
from dataclasses import replace

from torch_poc.core.block import Block
from torch_poc.core.context import Context
from torch_poc.core.cursor import Cursor, State

_LONGEST_GAP = 4096
"""The input is walked from one position to the next up to this far, and else opened anew."""


class Revisit:
    """Only goes forward. It leaves no trace on the pass: it moves no witness, and counts no ignored error."""

    def __init__(self, open: Callable[[Context, State], Cursor], ctx: Context) -> None:
        self.open, self.ctx = open, ctx
        self.cursor: Cursor | None = None
        self.position = 0

    def go(self, state: State, position: int) -> None:
        """Go to `position`, which `state` stands for, unless that lies behind."""
        if self.cursor is None or position - self.position > _LONGEST_GAP:
            self.__exit__()
            self.cursor = self.open(self.ctx._replace(run=replace(self.ctx.run, witnesses={})), state)
        elif position > self.position:
            self.cursor.skip(position - self.position)
        self.position = max(position, self.position)

    def read(self, n: int) -> Block:
        assert self.cursor is not None
        block = self.cursor.read(n)
        self.position += len(block)
        return block

    def __enter__(self) -> "Revisit":
        return self

    def __exit__(self, *exception: object) -> None:
        cursor, self.cursor = self.cursor, None
        if cursor is not None:
            cursor.close()
