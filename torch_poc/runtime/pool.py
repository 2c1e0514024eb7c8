"""A pool of worker processes. Tasks go out on a socket, and results come back through staging memory."""

import multiprocessing
import os
import pickle
import select
import signal
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any

from torch_poc.core.errors import WorkerError
from torch_poc.runtime import parcel
from torch_poc.runtime.parcel import Destination, Message, Parcel
from torch_poc.runtime.shared import on_release
from torch_poc.runtime.spawning import Shipped
from torch_poc.runtime.staging import Arena, Shelf
from torch_poc.runtime.worker import Job, serve

_EXIT_SECONDS = 1.0

# A worker learns of its parent's death from the end of its socket, so no other child may hold the parent's end.
_parent_ends: "weakref.WeakSet[Connection]" = weakref.WeakSet()


def _close_inherited() -> None:
    for connection in list(_parent_ends):
        connection.close()


os.register_at_fork(after_in_child=_close_inherited)


class Ticket:
    """A task that was handed to a worker."""

    def __init__(self, worker: int, probe: Any = None) -> None:
        self.worker = worker
        self.parcel: Parcel | None = None
        self.note: Any = None
        """What the job says of its result, which is known without opening the parcel."""
        self.seconds = self.cpu_seconds = 0.0
        self.probe = probe
        """From `tp.profile`: its `meter(job)` surrounds the task in the worker, and `add` gets what that read."""


class _Worker:
    def __init__(self, process: Any, connection: Connection, arena: Arena) -> None:
        self.process, self.connection, self.arena = process, connection, arena
        self.tickets: deque[Ticket] = deque()


class ProcessPool:
    """Each worker answers its tasks in order. It needs no thread: whoever waits for a ticket receives for all.

    Args:
        job: What the workers do. It reaches them by fork, or else by pickle.
        shelf: Where the workers' staging memory comes from, and returns to.
        context: A multiprocessing context; None for the default one.
    """

    def __init__(self, job: Job, size: int, shelf: Shelf, context: Any = None) -> None:
        self._workers: list[_Worker] = []
        self._numbers = {id(item): number for number, item in enumerate(job.known)}
        self._job, self.known, self.dispensable = Shipped(job), job.known, job.dispensable
        self._receiving, self._sending = threading.Lock(), threading.Lock()
        self._poll = select.poll()
        self._by_fd: dict[int, int] = {}
        self._checked = time.monotonic()
        self._broken: str | None = None
        self._stop = on_release(self, _stop, self._workers, shelf, at_exit=True)
        try:
            for index in range(size):
                self._start(index, shelf.borrow(), context or multiprocessing)
        except BaseException:
            self.close()
            raise

    def _start(self, index: int, arena: Arena, context: Any) -> None:
        ours, theirs = multiprocessing.Pipe()
        _parent_ends.add(ours)
        process = context.Process(target=serve, args=(self._job, index, theirs, arena.file), daemon=True)
        with theirs:
            process.start()
        self._workers.append(_Worker(process, ours, arena))
        self._by_fd[ours.fileno()] = index
        self._poll.register(ours.fileno(), select.POLLIN)

    def __len__(self) -> int:
        return len(self._workers)

    @property
    def alive(self) -> bool:
        return self._stop.alive and self._broken is None

    def idlest(self, width: int) -> int:
        """Of the first `width` workers, the one with the fewest tasks."""
        return min(range(min(width, len(self))), key=lambda worker: len(self._workers[worker].tickets))

    def pickled(self, value: Any) -> bytes:
        return parcel.dumps(value, lambda item: self._numbers.get(id(item)))

    def submit(self, task: Any, destination: Destination, worker: int, *, probe: Any = None) -> Ticket:
        data = self.pickled((task, tuple(destination), probe and probe.meter))
        with self._sending:
            ticket = Ticket(worker, probe)
            self._workers[ticket.worker].tickets.append(ticket)
            self._talk(ticket.worker, Connection.send_bytes, data)
        return ticket

    def wait(self, done: Callable[[], Any], timeout: float = 0) -> bool:
        """Receive results until `done()`. False if `timeout` seconds, unless 0, pass first."""
        deadline = time.monotonic() + (timeout or float("inf"))
        while not done():
            if (left := deadline - time.monotonic()) <= 0:
                return False
            self.receive(min(left, 0.5), done)
        return True

    def receive(self, seconds: float = 0, done: Callable[[], Any] = bool) -> None:
        """Take in the results that are ready, waiting at most `seconds` for the first."""
        if not self._receiving.acquire(timeout=min(seconds, 0.002)):
            return
        try:
            self._check()
            for fd, _ in () if done() else self._poll.poll(1000 * seconds):
                worker = self._workers[self._by_fd[fd]]
                note, spent, cpu, readings, message = pickle.loads(self._talk(self._by_fd[fd], Connection.recv_bytes))
                ticket = worker.tickets.popleft()
                if readings is not None:
                    ticket.probe.add(readings)
                ticket.note, ticket.seconds, ticket.cpu_seconds = note, spent, cpu
                ticket.parcel = Parcel(Message._make(message), worker.arena)
        finally:
            self._receiving.release()

    def close(self) -> None:
        self._stop()

    def _check(self) -> None:
        if not self.alive:
            raise WorkerError(self._broken or "the workers have been shut down.")
        if time.monotonic() - self._checked > 0.5:  # A dead worker's own children may keep its socket open.
            self._checked = time.monotonic()
            for index, worker in enumerate(self._workers):
                if not worker.process.is_alive():
                    raise self._died(index)

    def _talk(self, index: int, call: Callable[..., Any], *arguments: Any) -> Any:
        self._check()
        try:
            return call(self._workers[index].connection, *arguments)
        except (EOFError, OSError):
            raise self._died(index) from None
        except BaseException:
            self._broken = "an exchange with a worker was interrupted."
            raise

    def _died(self, index: int) -> WorkerError:
        if not self._stop.alive:
            return WorkerError("the workers have been shut down.")
        process = self._workers[index].process
        process.join(_EXIT_SECONDS)
        code = process.exitcode
        how = f"exited unexpectedly with exit code {code}"
        if code is not None and code < 0:
            how = f"was killed by signal {-code} ({signal.Signals(-code).name})"
            how += ", as happens when memory runs out" * (code == -signal.SIGKILL)
        self._broken = f"worker {index} (pid {process.pid}) {how}."
        return WorkerError(self._broken)


def _stop(workers: Sequence[_Worker], shelf: Shelf) -> None:
    for worker in workers:
        worker.connection.close()
    # Each may finish its task first: a kill could leave a lock that it shares with the user's code taken.
    deadline = time.monotonic() + _EXIT_SECONDS
    for worker in reversed(workers):
        worker.process.join(max(0.0, deadline - time.monotonic()))
        worker.process.kill()
        worker.process.join()
        worker.tickets.clear()
        shelf.give_back(worker.arena)
