"""window: lists of nearby elements."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from torch_poc.core.block import EMPTY, Block, Objects
from torch_poc.core.context import Context
from torch_poc.core.copies import gathered, immutable
from torch_poc.core.cursor import BLOCK_ELEMENTS, Cursor, Loading, Lookahead, Relay, State
from torch_poc.core.node import Step
from torch_poc.core.spec import Spec
from torch_poc.ops.batch import as_list
from torch_poc.ops.dropping import fault_among


@dataclass(frozen=True, eq=False, repr=False)
class Window(Step):
    name = "window"
    size: int
    shift: int
    stride: int = 1
    drop_last: bool = False

    @property
    def span(self) -> int:
        return (self.size - 1) * self.stride + 1

    def cardinality(self) -> int:
        if (length := self.input.cardinality()) < 0:
            return length
        return max(0, (length - (self.span if self.drop_last else 1)) // self.shift + 1)

    def spec(self) -> Any:
        spec = self.input.spec()
        return spec.stacked(self.size if self.drop_last else None) if isinstance(spec, Spec) else None

    def open(self, ctx: Context, state: State) -> Cursor:
        inner, count = state or (None, 0)
        return _WindowCursor(self, ctx, Lookahead(Loading(ctx.open(self.input, inner))), count)


class _WindowCursor(Relay):
    input: Lookahead

    def __init__(self, step: Window, ctx: Context, input: Lookahead, count: int) -> None:
        self.step, self.ctx, self.input, self.count = step, ctx, input, count
        self.fault: Exception | None = None

    def _let_go(self, start: int, n: int) -> None:
        """Pass over up to `n` elements from the position `start`, which no further window will hold."""
        if self.step.input.indexable:  # No error can cut it short, so nothing need be computed.
            self.input.skip(n)
            return
        step, starts = self.step, range(0, self.count * self.step.shift, self.step.shift)
        stop, offsets = start + n, range(0, step.span, step.stride)
        while self.fault is None and start < stop and (block := self.input.read(stop - start)):
            unseen = [f for i, f in block.failures.items() if not any(start + i - o in starts for o in offsets)]
            self.fault = fault_among(unseen, step, self.ctx)
            start += len(block)

    def read(self, n: int) -> Block:
        step, input, span, shift = self.step, self.input, self.step.span, self.step.shift
        if self.fault is not None:
            raise self.fault
        wanted, position = span + (min(n, BLOCK_ELEMENTS // step.size + 1) - 1) * shift, self.count * shift
        if input.left < wanted:
            input.more(wanted - input.left)
        if input.ensure(span) < (span if step.drop_last else 1):
            self._let_go(position, input.left)
            return EMPTY if self.fault is None else self.read(n)
        held = input.held().load()[:wanted]
        if held.failures:  # One window at a time, so that a fault between two is raised there.
            starts, items = range(1), held.items
            windows = [held[np.arange(0, min(span, len(held)), step.stride)].merged(as_list)]
        else:
            starts, items = range(0, max(1, len(held) - span + 1), shift), held.items
            windows = [items[i : i + span : step.stride] for i in starts]
        self.count += len(starts)
        self._let_go(position, len(starts) * shift)
        if shift < span and not immutable(items):  # Or a change to one window would show in the next.
            windows = gathered(windows)
        return Objects.of(windows)

    def state(self) -> State:
        return self.input.state(), self.count
