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
        return _WindowCursor(self, Lookahead(Loading(ctx.open(self.input, state and state[0]))))


class _WindowCursor(Relay):
    input: Lookahead

    def __init__(self, step: Window, input: Lookahead) -> None:
        self.step, self.input = step, input

    def read(self, n: int) -> Block:
        step, input, span, shift = self.step, self.input, self.step.span, self.step.shift
        wanted = span + (min(n, BLOCK_ELEMENTS // step.size + 1) - 1) * shift
        if input.left < wanted:
            input.more(wanted - input.left)
        if input.ensure(span) < (span if step.drop_last else 1):
            return EMPTY
        held = input.held().load()[:wanted]
        starts = range(0, max(1, len(held) - span + 1), shift)
        input.skip(len(starts) * shift)
        items, stride = held.items, step.stride
        if held.failures:
            windows = [held[np.arange(i, min(i + span, len(held)), stride)].merged(as_list) for i in starts]
        else:
            windows = [items[i : i + span : stride] for i in starts]
        if shift < span and not immutable(items):  # Or a change to one window would show in the next.
            windows = gathered(windows)
        return Objects.of(windows)

    def state(self) -> State:
        return (self.input.state(),)
