"""interleave: the elements of several datasets, taken in turn, in tf.data's order.

Each slot has a clock, which counts the elements that it could have given so far. A slot's t-th place falls at a
fixed moment of the whole stream, and a dataset that ends leaves the rest of its turn empty. So slots meet only
in who gets the next input element. A read picks a window of moments, lets the slots fill it in the order in
which they run dry, and sorts what they gave by moment.
"""

import heapq
import reprlib
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from torch_poc.core import checkpoint
from torch_poc.core.block import EMPTY, Block, Objects, failed, join
from torch_poc.core.context import Context
from torch_poc.core.cursor import BLOCK_ELEMENTS, Buffer, Cursor, Loading, Relay, State
from torch_poc.core.errors import CheckpointError, Failure, annotate
from torch_poc.core.node import UNKNOWN, Node, Step
from torch_poc.ops.indexed import Indexed
from torch_poc.runtime import generators

AUTO_CYCLE_LENGTH = 16
_LONGEST_BLOCK = 1 << 40
_LONGEST_GAP = 4096
"""On a restore, the input is walked from one slot's element to the next up to this far, and else opened anew."""


@dataclass(frozen=True, eq=False, repr=False)
class Interleave(Step):
    name = "interleave"
    map_func: Callable[[Any], Any]
    cycle_length: int
    block_length: int = 1

    def cardinality(self) -> int:
        return 0 if self.input.cardinality() == 0 else UNKNOWN

    def spec(self) -> Any:
        return None

    def open(self, ctx: Context, state: State) -> Cursor:
        return _InterleaveCursor(self, ctx, state)

    def inner(self, element: Any) -> Node:
        dataset = self.map_func(element)
        node = getattr(dataset, "node", None)
        if not isinstance(node, Node):
            name = getattr(self.map_func, "__name__", self.map_func)
            raise _NoDataset(
                f"{self.name}: map_func {name} must return a tp.Dataset, but returned {reprlib.repr(dataset)} "
                f"({type(dataset).__name__}). Wrap it, for example in tp.from_sequence or tp.from_tensor_slices."
            )
        return node


class _NoDataset(TypeError):
    pass


@dataclass(frozen=True, eq=False, repr=False)
class _Broken(Indexed):
    """Stands in for the dataset of an input element that has none."""

    name = "broken"
    failure: Failure

    def cardinality(self) -> int:
        return 1

    def gather(self, positions: Any) -> Block:
        return failed(self.failure)


class _Slot:
    def __init__(self, index: int, clock: int) -> None:
        self.index, self.clock = index, clock
        self.buffer: Buffer | None = None
        self.node: Node | None = None
        self.source: tuple[State, int] = (None, 0)
        """The input's state before this slot's element, and that element's position."""
        self.element: Any = None
        self.faults: list[int] = []
        """The places of the failures in the buffer's block, last first."""

    @property
    def ready(self) -> int:
        """How many elements it holds before its next failure."""
        if self.buffer is None:
            return 0
        return self.faults[-1] - self.buffer.taken if self.faults else self.buffer.left

    def take(self, n: int) -> tuple[Block, int, int]:
        assert self.buffer is not None
        self.clock += n
        return self.buffer.read(n), self.index, self.clock - n

    def close(self) -> None:
        if self.buffer is not None:
            self.buffer.close()
        self.buffer = self.node = self.element = None


class _InterleaveCursor(Relay):
    def __init__(self, step: Interleave, ctx: Context, state: State) -> None:
        self.step, self.ctx = step, ctx
        self.turn = min(step.block_length, _LONGEST_BLOCK)
        self.round = self.turn * step.cycle_length
        self.position: int
        inner, self.position, saved = state or (None, 0, [(i, 0, None) for i in range(step.cycle_length)])
        self.slots = {index: _Slot(index, clock) for index, clock, _ in saved}
        self.input = self._open_input(inner)
        try:
            self._reopen(sorted([(open, self.slots[i]) for i, _, open in saved if open], key=lambda x: x[0][1]))
        except BaseException:
            self.close()
            raise
        self.queue = sorted((self._due(slot), slot.index) for slot in self.slots.values())

    def _open_input(self, state: State) -> Cursor:
        return Buffer(Loading(self.ctx._replace(decides=True).open(self.step.input, state), most=256))

    def _reopen(self, saved: Sequence[tuple[Any, _Slot]]) -> None:
        walker, passed = None, 0
        try:
            for (source, position, fingerprint, inner), slot in saved:
                if walker is not None and position - passed <= _LONGEST_GAP:
                    walker.skip(position - passed)
                else:
                    if walker is not None:
                        walker.close()
                    walker = self._open_input(source)
                passed = position + 1
                block = walker.read(1).load()
                node = self._dataset(block, position) if block else None
                if fingerprint is not None and isinstance(node, _Broken):
                    raise node.failure.error
                if node is None or (fingerprint and checkpoint.fingerprint(fingerprint) != node.fingerprint):
                    raise CheckpointError(
                        f"{self.step.label()}: element {position} of its input now gives {node!r}, which is not the "
                        "dataset that the checkpoint was reading. A file or the function has changed."
                    )
                self._start(slot, node, (source, position), block.items[0], inner if fingerprint else None)
        finally:
            if walker is not None:
                walker.close()

    def _dataset(self, block: Objects, position: int) -> Node:
        if block.failures:
            return _Broken(replace(block.failures[0], salvage=None))
        step = self.step
        watch = generators.must_check(self.ctx, step.map_func)
        with generators.forbidden(self.ctx, step, step.map_func) if watch else nullcontext():
            try:
                return step.inner(block.items[0])
            except _NoDataset as error:
                return _Broken(Failure(TypeError(*error.args), damage=False))
            except Exception as error:
                return _Broken(Failure.of(error, self._where(position, block.items[0])))

    def _where(self, position: int, element: Any) -> str:
        shown = repr(element) if isinstance(element, str) and len(element) < 500 else reprlib.repr(element)
        return f"in {self.step.label()}, at element {position} of its input ({shown})"

    def _start(self, slot: _Slot, node: Node, source: tuple[State, int], element: Any, state: State) -> None:
        run, key, *rest = self.ctx
        slot.buffer = Buffer(Context(run, (*key, source[1]), *rest).open(node, state))  # type: ignore[arg-type]
        slot.node, slot.source, slot.element = node, source, element

    def _moment(self, slot: _Slot, clock: int) -> int:
        turns, place = divmod(clock, self.turn)
        return turns * self.round + slot.index * self.turn + place

    def _places_before(self, slot: _Slot, moment: int) -> int:
        """How many more elements the slot may give before `moment`."""
        turns, rest = divmod(moment, self.round)
        return turns * self.turn + min(max(rest - slot.index * self.turn, 0), self.turn) - slot.clock

    def _due(self, slot: _Slot) -> int:
        """The moment at which the slot runs dry, or reaches a failure."""
        return self._moment(slot, slot.clock + slot.ready)

    def read(self, n: int) -> Block:
        n, slots, queue = min(n, BLOCK_ELEMENTS), self.slots, self.queue
        while slots:
            stop = min([self._moment(slot, slot.clock) for slot in slots.values()])
            stop += n // (len(slots) * self.turn) * self.round or n
            runs, failing = [], None
            while queue and queue[0][0] < stop:
                slot = slots[queue[0][1]]
                if ready := slot.ready:
                    runs.append(slot.take(ready))
                if slot.faults:
                    stop, failing = queue[0][0], slot
                elif self._refill(slot, stop):
                    heapq.heapreplace(queue, (self._due(slot), slot.index))
                else:
                    del slots[heapq.heappop(queue)[1]]
            runs += [slot.take(count) for slot in slots.values() if (count := self._places_before(slot, stop)) > 0]
            if runs:
                return self._in_order(runs)
            if failing is not None:
                return self._failure(failing)
        return EMPTY

    def _refill(self, slot: _Slot, stop: int) -> bool:
        """Give a dry slot more elements, or end its turn. False if it will never have any."""
        if slot.buffer is None:
            source = self.input.state(), self.position
            if not (block := self.input.read(1).load()):
                return False
            self.position += 1
            self._start(slot, self._dataset(block, source[1]), source, block.items[0], None)
        assert slot.buffer is not None
        if not slot.buffer.fill(self._places_before(slot, stop)):
            slot.close()
            slot.clock += self.turn - slot.clock % self.turn
        elif slot.buffer.block.failures:
            slot.faults = sorted(slot.buffer.block.failures, reverse=True)
        return True

    def _failure(self, slot: _Slot) -> Block:
        """As in tf.data, an error takes no place in the slot's turn."""
        assert slot.buffer is not None
        slot.faults.pop()
        block = slot.buffer.read(1)
        if isinstance(slot.node, _Broken):
            slot.close()
        else:
            annotate(block.failures[0].error, self._where(slot.source[1], slot.element))
        heapq.heapreplace(self.queue, (self._due(slot), slot.index))
        return block

    def _in_order(self, runs: list[tuple[Block, int, int]]) -> Block:
        blocks, indices, clocks = zip(*runs, strict=True)
        joined = join(blocks)
        ranks = {index: rank for rank, index in enumerate(sorted(set(indices)))}
        if len(ranks) == 1:
            return joined
        # Moments as if the cycle had only these slots, counted from the window's first round.
        sizes = np.array([len(block) for block in blocks])
        count = np.arange(len(joined))
        origin = min(clocks) // self.turn * self.turn
        moments = count + np.repeat(np.array([clock - origin for clock in clocks]) - (sizes.cumsum() - sizes), sizes)
        moments += moments // self.turn * ((len(ranks) - 1) * self.turn)
        moments += np.repeat([ranks[index] * self.turn for index in indices], sizes)
        moments -= moments.min()
        order = np.full(moments.max() + 1, -1)
        order[moments] = count
        return joined[order if len(order) == len(count) else order[order >= 0]]

    def state(self) -> State:
        slots = [
            (s.index, s.clock, s.buffer and (*s.source, None if type(s.node) is _Broken else s.node, s.buffer.state()))
            for s in self.slots.values()
        ]
        return self.input.state(), self.position, slots

    def close(self) -> None:
        for slot in self.slots.values():
            slot.close()
        self.input.close()
