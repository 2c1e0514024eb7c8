"""Loads the blocks of its input on threads or in processes, and gives them back in order."""

import inspect
import math
import multiprocessing
import os
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from time import perf_counter, thread_time
from types import CodeType
from typing import Any, Literal, NamedTuple, TypeAlias

import torch

from torch_poc.core.block import EMPTY, Block, Objects
from torch_poc.core.context import Context
from torch_poc.core.cursor import BLOCK_SECONDS, Cursor, Loading, Pacer, Relay, State
from torch_poc.core.errors import Failure, WorkerError
from torch_poc.core.node import AUTOTUNE, NEUTRAL
from torch_poc.core.selection import Selection
from torch_poc.ops.prefetch import ReadAhead, Transparent
from torch_poc.ops.random_map import reseeds_this_process
from torch_poc.ops.to import Arriving
from torch_poc.runtime import generators
from torch_poc.runtime.pool import ProcessPool, Ticket
from torch_poc.runtime.resources import memory_budget, usable_cpus
from torch_poc.runtime.staging import Shelf, Writer
from torch_poc.runtime.threads import ThreadPool
from torch_poc.runtime.transfer import Transfer, transfer_to
from torch_poc.runtime.tuning import MOST_PROCESSES, MOST_THREADS, Meter, Tuner, first_width
from torch_poc.runtime.worker import FAILED, Job

Executor: TypeAlias = Literal["threads", "processes"]
LENT: Any = "lent"
"""The key of the loader's pool among a run's."""
_LARGEST_TASK = 8192
_LARGEST_STEPS_BYTES = 1 << 20

_tuners: "weakref.WeakKeyDictionary[object, dict[object, Tuner]]" = weakref.WeakKeyDictionary()
"""By dataset or loader, and then by function: what is learnt in one epoch, or on one file, serves the next."""
os.register_at_fork(after_in_child=_tuners.clear)


def may_fork() -> bool:
    return not multiprocessing.current_process().daemon


def process_count(workers: int) -> int:
    """How many processes to start. Those that tune themselves may be many, in case their work is waiting."""
    cpus = math.ceil(usable_cpus())
    return min(max(cpus, min(8 * cpus, 16)), MOST_PROCESSES) if workers == AUTOTUNE else workers


def captured(makers: Sequence[Any]) -> list[Any]:
    """What functions that make inner datasets refer to, a tokenizer say. Workers that know it need not be sent it."""
    functions = [fn for maker in makers if inspect.isfunction(fn := getattr(maker, "func", maker))]
    names = [(fn.__globals__, name) for fn in functions for code in _codes(fn.__code__) for name in code.co_names]
    found = [scope[name] for scope, name in names if name in scope]
    for fn in functions:
        with suppress(ValueError):  # A variable that has no value yet.
            found += [cell.cell_contents for cell in fn.__closure__ or ()]
    return [value for value in found if not inspect.ismodule(value)]


def _codes(code: CodeType) -> list[CodeType]:
    return [code, *[inner for const in code.co_consts if isinstance(const, CodeType) for inner in _codes(const)]]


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
    _lent: bool = field(default=False, metadata=NEUTRAL)
    """Whether it uses the loader's workers."""
    _slots: int = field(default=0, metadata=NEUTRAL)
    """In an inner dataset of `interleave`: how many such datasets share those workers."""

    @property
    def size(self) -> int:
        return process_count(self.workers)

    @property
    def device(self) -> torch.device | None:
        return self.target or self.input.device

    def select(self, ctx: Context, state: State, selection: Selection) -> Cursor:
        pool = ctx.run.pools.get(LENT if self._lent else self)
        if (pool is None and reseeds_this_process(self.input, ctx)) or (self._slots and not self._reaches(pool, ctx)):
            return Loading(ctx.open(self.input, state, selection))
        runner = _Threads() if pool is None else _Processes(self, ctx, pool)
        tuner = self._tuner(ctx, pool) if self.workers == AUTOTUNE else None
        return ReadAhead(_PooledCursor(self, ctx.open(self.input, state, selection), runner, tuner))

    def _reaches(self, pool: ProcessPool | None, ctx: Context) -> bool:
        """An inner dataset is made after the workers were, so its steps have to travel with each task."""
        try:
            if pool is None or len(pool.pickled(self.input)) <= _LARGEST_STEPS_BYTES:
                return pool is not None
            why = "carries much data"
        except Exception as error:
            why = f"cannot be pickled ({error})"
        advice = f"{self.input.label()}, inside interleave, {why}, so it cannot run in the workers. Move it after."
        if ctx.background and self._reseeds:
            raise ValueError(advice)
        warnings.warn(advice, stacklevel=1)
        return False

    @property
    def _reseeds(self) -> bool:
        return any(getattr(step, "global_rng", False) for step in self.input.walk())

    def _tuner(self, ctx: Context, pool: ProcessPool | None) -> Tuner:
        fn = getattr(self.input, "user_function", None)
        key = pool is None, getattr(fn, "__code__", type(fn)), () if ctx.key else self.fingerprint
        tuners = _tuners.setdefault(ctx.run.owner, {})
        if key not in tuners:
            least = int(pool is not None and (self._reseeds or not pool.dispensable))
            tuners[key] = Tuner(first_width(), least, MOST_THREADS if pool is None else len(pool), pool is None)
        return tuners[key]


@dataclass(frozen=True, eq=False, repr=False)
class Loaded(Transparent):
    """Loads its input's blocks here, where a pool further down would have."""

    name = "load"

    def select(self, ctx: Context, state: State, selection: Selection) -> Cursor:
        return Loading(ctx.open(self.input, state, selection))


class _Task(NamedTuple):
    result: Callable[[], tuple[Block, float, float]]
    """Waits for the loaded block, and gives the seconds that it took, and the processor seconds."""
    done: Callable[[], bool] = bool


def _timed(load: Callable[[], Block]) -> tuple[Block, float, float]:
    start, cpu = perf_counter(), thread_time()
    return load(), perf_counter() - start, thread_time() - cpu


class _Threads:
    def __init__(self) -> None:
        self.pool = ThreadPool(1)

    def submit(self, block: Block, width: int) -> _Task:
        if not width:
            return _Task(partial(_timed, block.load))
        stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None

        def load() -> Block:
            if stream is not None:
                torch.cuda.set_stream(stream)
            return block.load()

        self.pool.width = width
        future = self.pool.submit(partial(_timed, load))
        return _Task(future.result, future.done)

    def close(self) -> None:
        self.pool.close()


class _Processes:
    def __init__(self, step: Pooled, ctx: Context, pool: ProcessPool) -> None:
        self.step, self.pool = step, pool
        self.transfer = (
            None if step.target is None else transfer_to("to", step.target, Shelf(ctx.run.owner), elements=True)
        )
        self.destination = Transfer.destination(step.target, elements=True)

    def submit(self, block: Block, width: int) -> _Task:
        if not width:
            return _Task(partial(_timed, block.load if self.transfer is None else partial(self._send, block)))
        ticket, count = self.pool.submit(block, self.destination, self.pool.idlest(width)), len(block)
        return _Task(
            lambda: (self._receive(ticket, count), ticket.seconds, ticket.cpu_seconds), partial(self._done, ticket)
        )

    def _done(self, ticket: Ticket) -> bool:
        self.pool.receive(0, lambda: ticket.parcel)
        return ticket.parcel is not None

    def _send(self, block: Block) -> Block:
        assert self.transfer is not None
        arrival = self.transfer.send(lambda allocate: block.load(allocate).results())
        return Arriving.of(arrival, len(block), block.loaded_nbytes, self.transfer.device)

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

    def __init__(self, step: Pooled, input: Cursor, runner: _Threads | _Processes, tuner: Tuner | None) -> None:
        self.step, self.input, self.runner = step, input, runner
        self.meter = tuner and Meter(tuner)
        self.tasks: deque[tuple[State, _Task]] = deque()
        self.pacer = Pacer(2 * BLOCK_SECONDS)
        self.affordable = math.inf
        """How many blocks fit in the memory budget."""
        self.budget = memory_budget() if tuner else math.inf
        self.begun = False

    def _depth(self, width: int) -> int:
        step = self.step
        return width and (max(2, width * step.depth // step._slots) if step._slots else width * step.depth)

    def _top_up(self) -> None:
        width = self.meter.tuner.width if self.meter else self.step.workers
        while len(self.tasks) < max(1, min(self._depth(width), self.affordable)):
            mark = self.input.state()
            if not (block := self.input.read(min(self.pacer.size, _LARGEST_TASK))):
                return
            self.tasks.append((mark, self.runner.submit(block, width)))

    def read(self, n: int) -> Block:
        self.begun, start = True, perf_counter()
        self._top_up()
        if not self.tasks:
            return EMPTY
        block, seconds, cpu = self.tasks.popleft()[1].result()
        nbytes = block.nbytes
        self.pacer.note(len(block), seconds, nbytes)
        self.affordable = self.budget / (nbytes + 1)
        self._top_up()
        if self.meter:
            self.meter.note(len(block), perf_counter() - start, seconds, cpu, len(self.tasks))
        return block

    def fullness(self) -> float:
        """The share of the tasks in flight that are finished."""
        return sum(task.done() for _, task in self.tasks) / max(1, len(self.tasks))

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

    def __init__(self, nodes: Sequence[Any], setup: Callable[[int], None] | None = None) -> None:
        self.known, self.setup = nodes, setup
        self.dispensable = getattr(setup, "dispensable", setup is None)

    def start(self, worker: int) -> None:
        if self.setup is None:
            generators.seed_all(torch.Generator().seed())  # Or forked workers would all repeat the same draws.
        else:
            self.setup(worker)

    def run(self, task: Block, writer: Writer) -> tuple[Any, Any]:
        return None, task.load(writer).results()
