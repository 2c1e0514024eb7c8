"""scan: a function of each element and of a value that it carries along."""

import reprlib
from collections.abc import Callable
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

from torch_poc.core import plain
from torch_poc.core.block import Block
from torch_poc.core.context import Context
from torch_poc.core.copies import IMMUTABLE, copied
from torch_poc.core.cursor import CALL_BYTES, Cursor, Pacer, Relay, State
from torch_poc.core.node import NEUTRAL, Step
from torch_poc.ops.elementwise import MOST_CALLS, call_each, checker, watching


@dataclass(frozen=True, eq=False, repr=False)
class Scan(Step):
    name = "scan"
    initial_state: Any
    scan_func: Callable[[Any, Any], Any]
    output_spec: Any = field(default=None, metadata=NEUTRAL)

    def spec(self) -> Any:
        return self.output_spec

    def snapshot(self, value: Any) -> Any:
        try:
            return plain.encode(value)
        except TypeError as error:
            raise TypeError(f"scan: {error}") from None

    def open(self, ctx: Context, state: State) -> Cursor:
        inner, seen, saved = state or (None, 0, self.snapshot(self.initial_state))
        return _ScanCursor(self, ctx, plain.decode(saved, self.initial_state), ctx.open(self.input, inner), seen, saved)


class _ScanCursor(Relay):
    def __init__(self, step: Scan, ctx: Context, value: Any, input: Cursor, seen: int, saved: Any) -> None:
        self.step, self.ctx, self.value, self.input, self.seen, self.saved = step, ctx, value, input, seen, saved
        self.pacer = Pacer(nbytes=CALL_BYTES)

    def read(self, n: int) -> Block:
        step, ctx, fn, value, start = self.step, self.ctx, self.step.scan_func, self.value, perf_counter()
        if not (block := self.input.read(min(n, self.pacer.size, MOST_CALLS))):
            return block

        def advance(item: Any) -> Any:
            nonlocal value
            result = fn(value, item)
            if type(result) is not tuple or len(result) != 2:
                raise TypeError(f"scan: scan_func must return (state, output), not {reprlib.repr(result)}.")
            value, output = result
            return output if type(value) in IMMUTABLE else copied(output)  # It may be a part of the state.

        with watching(ctx, step, fn if ctx.decides else None):
            done = call_each(step, block, block.load(), self.seen, advance, checker(step.name, step.output_spec))
        self.pacer.note(len(done), perf_counter() - start, max(done.nbytes, block.loaded_nbytes))
        self.value, self.saved = value, step.snapshot(value)
        self.seen += len(block)
        return done

    def state(self) -> State:
        return self.input.state(), self.seen, self.saved
