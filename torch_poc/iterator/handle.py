"""The iterator that users hold."""

import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from torch_poc.core import checkpoint, spec
from torch_poc.core.checkpoint import Position
from torch_poc.core.errors import CheckpointError, UninitializedError
from torch_poc.core.node import Node
from torch_poc.iterator.passes import NOTHING, Pass
from torch_poc.iterator.plan import Plan
from torch_poc.runtime.pool import ProcessPool

if TYPE_CHECKING:
    from torch_poc.dataset import Dataset

T = TypeVar("T")


class Iterator(Generic[T]):
    """A position in one pass over a dataset. Many threads may read it, and each element goes to one of them.

    After an element's error, the next `next` goes on with the element after it.

    Args:
        spec: What `initialize` checks a dataset's `element_spec` against.

    Example:
        >>> import torch_poc as tp
        >>> first, second = iter(tp.range(4)), iter(tp.range(4))
        >>> next(first)
        0
        >>> second.load_state_dict(first.state_dict())
        >>> list(second)
        [1, 2, 3]
    """

    def __init__(self, spec: Any = None) -> None:
        self.spec = _declared(spec)
        self._lock = threading.RLock()
        self._ready = NOTHING
        self._bound: tuple[Dataset[Any], Plan] | None = None
        self._pools: dict[Node, ProcessPool] | None = None
        """Pools that are started, and wait for their pass."""
        self._pass: Pass | None = None
        self._position: Position | None = None
        """Where the next pass opens; None until the epoch is taken."""

    def initialize(self, dataset: "Dataset[T]") -> None:
        """Start a new pass over `dataset`. If it is refused, the iterator stays as it was."""
        if not isinstance(getattr(dataset, "node", None), Node):
            raise TypeError(f"initialize: expected a tp.Dataset, not {type(dataset).__name__}.")
        if self.spec is not None:
            spec.check("initialize", self.spec, dataset.element_spec)
        self._bind(dataset, Plan(dataset.node, dataset.node))

    def _bind(self, dataset: "Dataset[T]", plan: Plan) -> None:
        pools = plan.start_pools()  # Here, on the caller's thread, before this iterator has threads.
        with self._lock:
            self.close()
            self._bound, self._pools = (dataset, plan), pools
            if dataset.epochs.in_worker():  # A worker that is given no task must still count the pass.
                self._position = self._start(take=True)

    def __iter__(self) -> "Iterator[T]":
        return self

    def __next__(self) -> T:
        for element in self._ready:  # Taking from a list's iterator is atomic, so this needs no lock.
            return element  # type: ignore[no-any-return]
        with self._lock:
            while True:
                for element in self._ready:
                    return element  # type: ignore[no-any-return]
                if self._pass is None:
                    self._position = self._position or self._start(take=True)
                    self._pass = self._open(self._position)
                if self._pass.ended:
                    raise StopIteration
                try:
                    outcome = self._pass.advance()
                except BaseException:
                    self._stop(self._pass.position())  # The next call opens the pipeline again, at this place.
                    raise
                if isinstance(outcome, Exception):
                    try:
                        raise outcome
                    finally:
                        del outcome
                self._ready = outcome

    def state_dict(self) -> dict[str, Any]:
        """The position after the last element received. It is small, starts nothing, and holds no pickle."""
        with self._lock:
            position = self._pass.position() if self._pass else self._position or self._start(take=False)
            return checkpoint.save(self._binding()[0].node, position)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go to a saved position of the same pipeline. The dataset's next pass is then the epoch after it.

        Raises:
            CheckpointError: The pipeline, or its files, are not the ones saved. The iterator stays as it was.
        """
        with self._lock:
            dataset, _ = self._binding()
            position = checkpoint.load(dataset.node, state)
            if tuple(position.share) != (share := dataset.epochs.share_of_stream()):
                raise CheckpointError(
                    f"the checkpoint was saved by worker {position.share[0]} of {position.share[1]}, and this is "
                    f"worker {share[0]} of {share[1]}. Keep num_workers, or use tp.DataLoader, which resumes with any."
                )
            restored = self._open(position)
            self._stop(position)
            self._pass = restored
            dataset.epochs.set(position.epoch + 1, position.seed)

    def reset(self) -> None:
        """Start the same pass again: the same epoch, in the same order."""
        with self._lock:
            self._binding()
            if (position := self._position) is not None:
                self._stop(Position(position.seed, position.epoch, share=position.share))

    def close(self) -> None:
        """Free threads, processes and files. The iterator is then uninitialised."""
        with self._lock:
            self._stop(None)
            if self._bound is not None and self._pools:
                self._bound[1].stop_pools(self._pools)
            self._bound = self._pools = None

    @property
    def ignored(self) -> int:
        """How many bad elements `ignore_errors` has dropped in this pass, those read ahead included."""
        with self._lock:
            return self._pass.run.ignored if self._pass else self._position.ignored if self._position else 0

    def __enter__(self) -> "Iterator[T]":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _binding(self) -> "tuple[Dataset[Any], Plan]":
        if self._bound is None:
            raise UninitializedError("the iterator is closed or was never initialised: call initialize(dataset).")
        return self._bound

    def _start(self, take: bool) -> Position:
        epochs = self._binding()[0].epochs
        return Position(epochs.seed(), epochs.take() if take else epochs.peek(), share=epochs.share_of_stream())

    def _open(self, position: Position) -> Pass:
        plan = self._binding()[1]
        pools, self._pools = self._pools, None
        return Pass(plan, plan.start_pools() if pools is None else pools, position)

    def _stop(self, position: Position | None) -> None:
        running, self._pass, self._ready, self._position = self._pass, None, NOTHING, position
        if running is not None:
            running.close()


def _declared(value: Any) -> Any:
    return spec.declared("Iterator", value)
