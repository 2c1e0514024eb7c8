"""The two ways to turn an epoch's indices into batches: in this process, or in workers."""

import copy
import pickle
from collections import deque
from typing import Any

from torch_poc.core.errors import CheckpointError, Failure, WorkerError
from torch_poc.loader.reading import BATCH, END, Begin, Note, Reader, Recipe
from torch_poc.loader.sampling import DONE, Indices
from torch_poc.runtime.parcel import Destination
from torch_poc.runtime.pool import ProcessPool, Ticket
from torch_poc.runtime.transfer import Arrival, Transfer
from torch_poc.runtime.worker import FAILED

_SENT_AHEAD = 2
"""How many batches are on their way to the device, beyond the one being delivered."""


class Here:
    """Reads nothing ahead: the dataset may share the global generators with the training step."""

    def __init__(self, reader: Reader, indices: Indices, pending: dict[int, Any]) -> None:
        self.reader, self.recipe, self.indices, self._pending = reader, reader.recipe, indices, pending

    def next(self, transfer: Transfer) -> Any:
        if self.recipe.iterable:
            return self._fetch(self.recipe.constant, transfer)
        if not self._pending:
            if (indices := self.indices.draw()) is DONE:
                raise StopIteration
            self._pending[self.indices.drawn - 1] = indices
        number = min(self._pending)  # It stays pending if Ctrl-C comes, so that a checkpoint then loses nothing.
        try:
            batch = self._fetch(self._pending[number], transfer)
        except Exception:
            del self._pending[number]
            raise
        del self._pending[number]
        return batch

    def _fetch(self, indices: Any, transfer: Transfer) -> Any:
        return transfer.send(lambda allocate: self.reader.fetch(indices, allocate))()

    def pending(self) -> dict[int, Any]:
        return self._pending

    def state(self) -> dict[str, Any]:
        return {"readers": [{"reader": copy.deepcopy(self.reader.state())}], "turn": []}

    def let_go(self) -> None:
        self.reader.let_go()


class _Task:
    def __init__(self, number: int, indices: Any, ticket: Ticket) -> None:
        self.number, self.indices, self.ticket = number, indices, ticket
        self.arrival: Arrival | None = None


class InWorkers:
    """Each worker always has `depth` tasks, and gets a new one as one of its batches is delivered.

    So workers take turns as in torch's loader, and the sampler is drawn from at the same moments.
    """

    def __init__(self, pool: ProcessPool, recipe: Recipe, indices: Indices, loader: Any) -> None:
        self.pool, self.recipe, self.indices = pool, recipe, indices
        self.depth, self.timeout, self.in_order = loader.prefetch_factor, loader.timeout, loader.in_order
        self.destination = Transfer.destination(loader.device)
        self.tasks: deque[_Task] = deque()
        self._begun: list[Ticket] = []
        self._latest: list[dict[str, Any]] = []
        """For each worker, the parts of its snapshot that came with the batches delivered so far."""
        self.delivered: Ticket | None = None
        self._starts: list[Begin] = []
        self._backlog: dict[int, Any] = {}

    def begin(self, starts: list[Begin], turn: list[int], pending: dict[int, Any]) -> None:
        """Start the epoch in each worker, and hand out the first tasks: `pending` ones, to workers in `turn`."""
        self._latest = [{} for _ in starts]
        self._begun = [self.pool.submit(start, Destination(), worker) for worker, start in enumerate(starts)]
        self._starts, self._backlog = starts, pending
        for worker in turn * self.depth:
            self._submit(worker)

    def _submit(self, worker: int) -> None:
        if self.recipe.iterable:
            number, indices = -1, self.recipe.constant
        elif self._backlog:
            indices = self._backlog.pop(number := min(self._backlog))
        else:
            number, indices = self.indices.drawn, self.indices.draw()
        if indices is not DONE:
            self.tasks.append(_Task(number, indices, self.pool.submit(indices, self.destination, worker)))

    def _due(self) -> _Task | None:
        if self.in_order:
            return self.tasks[0] if self.tasks[0].ticket.parcel else None
        return next((task for task in self.tasks if task.ticket.parcel), None)

    def next(self, transfer: Transfer) -> Any:
        while self.tasks:
            if not self.pool.wait(self._due, self.timeout):
                raise WorkerError(f"DataLoader timed out after {self.timeout} seconds")
            task = self._due()
            assert task is not None and task.ticket.parcel is not None
            ticket, parcel = task.ticket, task.ticket.parcel
            outcome = self._send_on(task, transfer)
            if outcome == END:
                self.tasks = deque(other for other in self.tasks if other.ticket.worker != ticket.worker)
                self._keep(ticket.worker, ticket.note)
                continue
            if not self.tasks[min(_SENT_AHEAD, len(self.tasks) - 1)].ticket.parcel:
                self.pool.receive()
            for _, later in zip(range(_SENT_AHEAD + 1), self.tasks, strict=False):
                self._send_on(later, transfer)
            self._submit(ticket.worker)
            self.tasks.remove(task)
            ticket.parcel, self.delivered = None, ticket
            if outcome != FAILED:
                self._keep(ticket.worker, ticket.note)
            if task.arrival is not None:
                return task.arrival()
            if outcome == FAILED:
                raise parcel.open().error
            parcel.open().reraise()
        raise StopIteration

    def _send_on(self, task: _Task, transfer: Transfer) -> str | None:
        """Start a finished task's batch on its way, and return the task's outcome."""
        if task.ticket.parcel is None:
            return None
        outcome: str = FAILED if task.ticket.note == FAILED else task.ticket.note.outcome
        if outcome == BATCH and task.arrival is None:
            task.arrival = transfer.forward(task.ticket.parcel)
        return outcome

    def _keep(self, worker: int, note: Note) -> None:
        self._latest[worker].update(_parts(note))

    def _snapshot(self, worker: int) -> dict[str, Any] | None:
        if not isinstance(first := self._begun[worker].note, Note):  # Stopped before it began: it can begin again.
            return self._starts[worker].saved
        parts = {**_parts(first), **self._latest[worker]}
        reader = pickle.loads(parts["reader"])
        if isinstance(reader, Failure):
            raise CheckpointError(f"the dataset's state cannot be saved: {reader.error}") from reader.error
        reader = reader and {**reader, **parts.get("progress", {})}
        return {"reader": reader, "generators": pickle.loads(parts["generators"])}

    def pending(self) -> dict[int, Any]:
        return {**self._backlog, **{task.number: task.indices for task in self.tasks if task.number >= 0}}

    def state(self) -> dict[str, Any]:
        if self.pool.alive and not self.pool.wait(lambda: all(t.note for t in self._begun), self.timeout):
            raise WorkerError(f"DataLoader timed out after {self.timeout} seconds")
        readers = [self._snapshot(worker) for worker in range(len(self._begun))]
        return {"readers": readers, "turn": list(dict.fromkeys(task.ticket.worker for task in self.tasks))}

    def let_go(self) -> None:
        """Drop the batches that were never delivered, and keep what `state` needs."""
        for task in self.tasks:
            task.ticket, task.arrival = Ticket(task.ticket.worker), None


def _parts(note: Note) -> dict[str, Any]:
    return {name: part for name, part in zip(Note._fields, note, strict=True) if part is not None}
