"""prefetch: runs its input on a thread, ahead of the consumer."""

import threading
from collections import deque
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

import torch

from torch_poc.core.block import EMPTY, Block
from torch_poc.core.context import Context
from torch_poc.core.cursor import LOADED_ELEMENTS, Buffer, Cursor, Pacer, State
from torch_poc.core.node import AUTOTUNE, NEUTRAL, Step
from torch_poc.core.selection import Selection
from torch_poc.ops.random_map import reseeds_this_process
from torch_poc.runtime.resources import memory_budget
from torch_poc.runtime.threads import JOIN_SECONDS, work_alone

_FIRST_BLOCKS, _MOST_BLOCKS = 3, 256
_MOST_DEVICE_BYTES = 256 << 20


@dataclass(frozen=True, eq=False, repr=False)
class Transparent(Step):
    """A step that changes when or where its input runs, and neither its stream nor its checkpoints."""

    neutral = keeps_elements = True

    @property
    def indexable(self) -> bool:
        return self.input.indexable


@dataclass(frozen=True, eq=False, repr=False)
class Prefetch(Transparent):
    name = "prefetch"
    buffer_size: int = field(default=AUTOTUNE, metadata=NEUTRAL)

    def select(self, ctx: Context, state: State, selection: Selection) -> Cursor:
        if self.buffer_size == 0 or reseeds_this_process(self.input, ctx):
            return ctx.open(self.input, state, selection)
        input = ctx._replace(background=True).open(self.input, state, selection)
        on_device = self.device is not None and self.device.type != "cpu"
        return ReadAhead(_PrefetchCursor(input, self.buffer_size, _MOST_DEVICE_BYTES if on_device else memory_budget()))


class ReadAhead(Buffer):
    """For a cursor that works ahead of its reader, and so can skip only until it has `begun`."""

    def skip(self, n: int) -> int:
        return Cursor.skip(self, n) if self.input.begun else self.input.skip(n)  # type: ignore[attr-defined]


class _PrefetchCursor(Cursor):
    """Gives whole blocks, whatever it is asked for. Its thread starts at the first read, and then owns the input."""

    def __init__(self, input: Cursor, limit: int, budget: int) -> None:
        self.input, self.limit, self.budget = input, limit, budget
        self.depth, self.was_full = _FIRST_BLOCKS, False
        """With AUTOTUNE: how many blocks it holds, and whether it has held so many since that number was set."""
        self.mark = input.state()
        self.queue: deque[tuple[Block | BaseException, State, int]] = deque()
        self.count = self.nbytes = 0
        self.changed = threading.Condition()
        self.closed = False
        self.thread: threading.Thread | None = None
        self.stream: torch.cuda.Stream | None = None

    def _room(self) -> int:
        """How many elements may be read now."""
        if self.limit != AUTOTUNE:
            return self.limit - self.count
        self.was_full |= len(self.queue) >= self.depth
        full = len(self.queue) >= self.depth or (len(self.queue) >= 2 and self.nbytes >= self.budget)
        return 0 if full or self.count >= 2 * LOADED_ELEMENTS else LOADED_ELEMENTS

    def fullness(self) -> float:
        """The share of the queue's places that hold finished work."""
        if self._room() <= 0:
            return 1.0
        return len(self.queue) / self.depth if self.limit == AUTOTUNE else self.count / self.limit

    def _produce(self, grad: bool) -> None:
        torch.set_grad_enabled(grad)
        pacer, block = Pacer(), None
        try:
            if self.stream is not None:
                torch.cuda.set_stream(self.stream)
            else:  # The training step needs the processors.
                work_alone()
            while block is None or block:
                with self.changed:
                    self.changed.wait_for(lambda: self.closed or self._room() > 0)
                    if self.closed:
                        return
                    room = self._room()
                start = perf_counter()
                block = self.input.read(min(room, pacer.size)).prepared()
                nbytes = block.nbytes
                pacer.note(len(block), perf_counter() - start, nbytes)
                self._put(block, self.input.state(), len(block), nbytes)
        except BaseException as error:
            self._put(error, None, 0, 0)
        finally:
            self.input.close()

    def _put(self, item: Block | BaseException, mark: State, count: int, nbytes: int) -> None:
        with self.changed:
            if not self.closed:
                self.queue.append((item, mark, nbytes))
                self.count += count
                self.nbytes += nbytes
                self.changed.notify_all()

    def read(self, n: int) -> Block:
        if self.thread is None:
            # Work that the thread queues on a GPU goes to the consumer's device and stream.
            self.stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None
            arguments: Any = (torch.is_grad_enabled(),)
            self.thread = threading.Thread(target=self._produce, args=arguments, name="torch_poc-prefetch", daemon=True)
            self.thread.start()
        with self.changed:
            if self.was_full and not self.queue:  # The input keeps up on average, but it comes in bursts.
                self.depth, self.was_full = min(2 * self.depth, _MOST_BLOCKS), False
            self.changed.wait_for(lambda: self.queue or self.closed)
            block, mark, nbytes = self.queue[0] if self.queue else (EMPTY, self.mark, 0)
            if isinstance(block, BaseException):
                raise block
            if block:
                self.queue.popleft()
                self.mark = mark
                self.count -= len(block)
                self.nbytes -= nbytes
                self.changed.notify_all()
        if self.stream is not None and (current := torch.cuda.current_stream(self.stream.device)) != self.stream:
            current.wait_stream(self.stream)
        return block

    @property
    def begun(self) -> bool:
        return self.thread is not None

    def skip(self, n: int) -> int:
        skipped = self.input.skip(n)
        self.mark = self.input.state()
        return skipped

    def state(self) -> State:
        return self.mark

    def close(self) -> None:
        with self.changed:
            self.closed = True
            self.queue.clear()
            self.changed.notify_all()
        if self.thread is None:
            self.input.close()
        elif self.thread is not threading.current_thread():
            self.thread.join(JOIN_SECONDS)
