"""Loads the blocks of its input on threads or in processes, and gives them back in order."""

import os
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, Literal, TypeAlias

import torch

from torch_poc.core.block import EMPTY, Block, Objects
from torch_poc.core.context import Context
from torch_poc.core.cursor import BLOCK_SECONDS, Cursor, Loading, Pacer, Relay, State
from torch_poc.core.errors import Failure, WorkerError
from torch_poc.core.node import AUTOTUNE, NEUTRAL, Node
from torch_poc.core.selection import Selection
from torch_poc.ops.prefetch import ReadAhead, Transparent
from torch_poc.ops.random_map import reseeds_this_process
from torch_poc.ops.to import Arriving
from torch_poc.runtime import generators
from torch_poc.runtime.pool import ProcessPool, Ticket
from torch_poc.runtime.staging import Shelf, Writer
from torch_poc.runtime.transfer import Transfer, transfer_to
from torch_poc.runtime.worker import FAILED, Job

Executor: TypeAlias = Literal["threads", "processes"]
_Result: TypeAlias = Callable[[], tuple[Block, float]]
"""Waits for a loaded block, and gives the seconds of work that it took."""


@dataclass(frozen=True, eq=False, repr=False)
class Pooled(Transparent):
    """Its input hands on blocks that are yet to be computed, so one planner decides the order for all workers."""

    name = "parallel"
    workers: int = field(metadata=NEUTRAL)
    executor: Executor = field(default="threads", metadata=NEUTRAL)
    depth: int = field(default=2, metadata=NEUTRAL)
    """Blocks in flight for each worker."""
    timeout: float = field(default=0, metadata=NEUTRAL)
    target: torch.device | None = field(default=None, metadata=NEUTRAL)
    """Where results go, straight from the workers' staging memory."""

    @property
    def size(self) -> int:
        return len(os.sched_getaffinity(0)) if self.workers == AUTOTUNE else self.workers

    @property
    def device(self) -> torch.device | None:
        return self.target or self.input.device

    def select(self, ctx: Context, state: State, selection: Selection) -> Cursor:
        pool = ctx.run.pools.get(self)
        if pool is None and reseeds_this_process(self.input, ctx):
            return Loading(ctx.open(self.input, state, selection))
        runner = _Threads(self.size) if pool is None else _Processes(self, ctx, pool)
        return ReadAhead(_PooledCursor(ctx.open(self.input, state, selection), runner, self.size * self.depth))


@dataclass(frozen=True, eq=False, repr=False)
class Loaded(Transparent):
    """Loads its input's blocks here, where a pool further down would have."""

    name = "load"

    def select(self, ctx: Context, state: State, selection: Selection) -> Cursor:
        return Loading(ctx.open(self.input, state, selection))


class _Threads:
    def __init__(self, workers: int) -> None:
        self.executor = ThreadPoolExecutor(workers, "torch_poc-map")

    def submit(self, block: Block) -> _Result:
        stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None

        def load() -> tuple[Block, float]:
            if stream is not None:
                torch.cuda.set_stream(stream)
            start = perf_counter()
            return block.load(), perf_counter() - start

        return self.executor.submit(load).result

    def close(self) -> None:
        self.executor.shutdown(cancel_futures=True)


class _Processes:
    def __init__(self, step: Pooled, ctx: Context, pool: ProcessPool) -> None:
        self.step, self.pool = step, pool
        self.transfer = (
            None if step.target is None else transfer_to("to", step.target, Shelf(ctx.run.owner), arrays=True)
        )
        self.destination = Transfer.destination(step.target, arrays=True)

    def submit(self, block: Block) -> _Result:
        ticket, count = self.pool.submit(block, self.destination), len(block)
        return lambda: (self._receive(ticket, count), ticket.seconds)

    def _receive(self, ticket: Ticket, count: int) -> Block:
        if not self.pool.wait(lambda: ticket.parcel, self.step.timeout):
            raise WorkerError(f"DataLoader timed out after {self.step.timeout} seconds")
        parcel, ticket.parcel = ticket.parcel, None
        assert parcel is not None
        if ticket.note == FAILED:
            return Objects.of([Failure(parcel.open().error, damage=False)] * count)
        if self.transfer is None:
            return Objects.of(parcel.open())
        return Arriving.of(self.transfer.forward(parcel), count, parcel.message.size, self.transfer.device)

    def close(self) -> None:
        if self.transfer is not None:
            self.transfer.close()


class _PooledCursor(Relay):
    """Gives whole blocks, whatever it is asked for."""

    def __init__(self, input: Cursor, runner: _Threads | _Processes, depth: int) -> None:
        self.input, self.runner, self.depth = input, runner, depth
        self.tasks: deque[tuple[State, _Result]] = deque()
        self.pacer = Pacer(2 * BLOCK_SECONDS)
        self.begun = False

    def _top_up(self) -> None:
        while len(self.tasks) < self.depth:
            mark = self.input.state()
            if not (block := self.input.read(self.pacer.size)):
                return
            self.tasks.append((mark, self.runner.submit(block)))

    def read(self, n: int) -> Block:
        self.begun = True
        self._top_up()
        if not self.tasks:
            return EMPTY
        block, seconds = self.tasks.popleft()[1]()
        self.pacer.note(len(block), seconds, block.nbytes)
        self._top_up()
        return block

    def skip(self, n: int) -> int:
        return self.input.skip(n)

    def state(self) -> State:
        return self.tasks[0][0] if self.tasks else self.input.state()

    def close(self) -> None:
        self.tasks.clear()
        self.runner.close()
        self.input.close()


class LoadBlocks(Job):
    """What a pipeline's worker processes do. They know its nodes, so a task carries no function and no source."""

    def __init__(self, nodes: Sequence[Node], setup: Callable[[int], None] | None = None) -> None:
        self.known, self.setup = nodes, setup

    def start(self, worker: int) -> None:
        if self.setup is None:
            generators.seed_all(torch.Generator().seed())  # Or forked workers would all repeat the same draws.
        else:
            self.setup(worker)

    def run(self, task: Block, writer: Writer) -> tuple[Any, Any]:
        return None, task.load(writer).results()
