"""distribute(by="file"): the pipeline runs once for each lane, on that lane's share of every list."""

from collections import deque
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from torch_poc.core.block import EMPTY, Block, mingle
from torch_poc.core.context import Context, Run
from torch_poc.core.cursor import BLOCK_ELEMENTS, Cursor, Lookahead, State
from torch_poc.core.node import INFINITE, NEUTRAL, UNKNOWN, Node, Step
from torch_poc.core.selection import ALL, ENDLESS, Selection
from torch_poc.ops.assert_cardinality import AssertCardinality
from torch_poc.ops.cache import Cache
from torch_poc.ops.concatenate import total
from torch_poc.ops.distribute import Distribute
from torch_poc.ops.filter import Filter
from torch_poc.ops.interleave import Interleave
from torch_poc.ops.list_files import ListFiles
from torch_poc.ops.mixing import Choose, Sample
from torch_poc.ops.repeat import Repeat
from torch_poc.ops.slice import Slice
from torch_poc.ops.split import Split
from torch_poc.ops.take_while import TakeWhile
from torch_poc.ops.unbatch import Unbatch
from torch_poc.ops.zip import Enumerate, Zip

LANES = "tp.lanes"
"""Marks, in a state, a row for each lane that goes on, in the order of their turns: its number, count and state."""

_GLOBAL = (Slice, Split, TakeWhile, Zip, Enumerate, Choose, Cache, AssertCardinality)
"""Steps that mean positions in the whole stream. In a lane they would select other elements."""


@dataclass(frozen=True, eq=False, repr=False)
class Share(Step):
    """A lane's part of a stream that all lanes agree on. The context's key holds the lane count and the lane."""

    name = "share"
    moves_only = keeps_elements = True
    files: int | None = None
    """If given, it shares out records, and only where the lanes outnumber these files."""

    def cardinality(self) -> int:
        length = self.input.cardinality()
        return length if length in (0, INFINITE) else UNKNOWN

    def cuts(self, lanes: int) -> bool:
        return lanes > (1 if self.files is None else self.files)

    def select(self, ctx: Context, state: State, selection: Selection) -> Cursor:
        lanes, lane = ctx.key or (1, 0)
        if not self.cuts(lanes):
            return ctx.open(self.input, state, selection)
        ctx.run.replicated |= not self.input.indexable
        return ctx._replace(key=()).open(self.input, state, selection.within(Selection(lane, lanes)))


def shared(node: Node) -> tuple[Node, int | None]:
    """`node` with a `Share` after each list; and the length of the shortest list not yet turned into records."""
    if node.indexable or _names_only(node):
        return Share(node), _length(node)
    if not node.inputs or isinstance(node, _GLOBAL):
        return Share(node), None
    inputs = {input: shared(input) for input in node.inputs}
    node = node.with_inputs(lambda input: inputs[input][0])
    fewest = min([count for _, count in inputs.values() if count is not None], default=None)
    if fewest is not None and isinstance(node, Interleave | Unbatch):
        return Share(node, fewest), None
    endless = isinstance(node, Repeat) and node.count is None
    if fewest is not None and endless and all(len(step.inputs) < 2 for step in node.walk()):
        return Share(node, fewest), fewest  # A lane that gets none of the list would have nothing to repeat.
    return node, fewest


def _length(names: Node) -> int:
    if (length := names.cardinality()) >= 0:
        return length
    with closing(Context(Run(0, 0, names)).open(names)) as cursor:
        return cursor.skip(ENDLESS)


def _names_only(node: Node) -> bool:
    """Whether it yields paths from `list_files`, once each, and so is cheap for every lane to walk."""
    if not node.inputs:
        return isinstance(node, ListFiles)
    keeps = (node.keeps_elements or isinstance(node, Filter)) and not isinstance(node, Repeat | Sample)
    return keeps and all(map(_names_only, node.inputs))


@dataclass(frozen=True, eq=False, repr=False)
class _Sized(Node):
    name = "sized"
    length: int

    def cardinality(self) -> int:
        return self.length


def _sized(node: Node, lane: Selection) -> Node:
    """A stand-in for `node` that has one lane's cardinality."""
    if not isinstance(node, Share):
        return node.with_inputs(lambda input: _sized(input, lane))
    length = node.input.cardinality()
    return _Sized(length if length < 0 else lane.count(length))


@dataclass(frozen=True, eq=False, repr=False)
class ByFile(Distribute):
    """Rank r runs the lanes r, r + world_size and so on, and takes from them in turn."""

    lanes: int | None = field(default=None, metadata=NEUTRAL)
    _lanes: list[int] = field(default_factory=lambda: [1], metadata=NEUTRAL)
    """Holds the lane count. Where none was given, a restore puts the checkpoint's here, for all later epochs."""
    _evened: bool = field(default=False, metadata=NEUTRAL)
    """Whether it stands in a plan, at whose end the ranks are evened out."""

    @property
    def lane_count(self) -> int:
        return self._lanes[0]

    def lanes_of(self, rank: int) -> range:
        return range(rank, self.lane_count, self.world_size)

    @cached_property
    def _counts(self) -> dict[tuple[int, int], int]:
        return {}

    def _count(self, rank: int) -> int:
        if (key := (rank, self.lane_count)) not in self._counts:
            lanes = [Selection(lane, self.lane_count) for lane in self.lanes_of(rank)]
            self._counts[key] = total([_sized(self.input, lane).cardinality() for lane in lanes])
        return self._counts[key]

    def cardinality(self) -> int:
        if self.uneven == "allow" or self._evened:
            return self._count(self.rank)
        # No lane has a longer share of any list than the one before it.
        first, last = self._count(0), self._count(self.world_size - 1)
        return UNKNOWN if first != last and min(first, last) < 0 else first if self.uneven == "pad" else last

    def open(self, ctx: Context, state: State) -> Cursor:
        rows = state[LANES] if state else [(lane, 0, None) for lane in self.lanes_of(self.rank)]
        return _Lanes(self, self.global_context(ctx), rows)

    def whole_readers(self) -> list[Share]:
        """The shares that are cut from records, all of which each lane then reads."""
        shares = [step for step in self.input.walk() if isinstance(step, Share) and step.cuts(self.lane_count)]
        return [step for step in shares if not (step.input.indexable or _names_only(step.input))]

    def remarks(self) -> list[str]:
        lanes = self.lane_count
        return [f"this rank runs {lanes // self.world_size} of {lanes} lanes"] + [
            f"every lane reads all records up to {share.input.name}, "
            + (f"since {share.files} files do not go round" if share.files else "and keeps its share of those")
            for share in self.whole_readers()
        ]


@dataclass
class _Lane:
    number: int
    count: int
    input: Lookahead


class _Lanes(Cursor):
    def __init__(self, step: ByFile, ctx: Context, rows: State) -> None:
        self.step = step
        self.queue: deque[_Lane] = deque()
        try:
            for number, count, state in rows:
                key = (step.lane_count, number) if step.lane_count > 1 else ()
                self.queue.append(_Lane(number, count, Lookahead(ctx._replace(key=key).open(step.input, state, ALL))))
        except BaseException:
            self.close()
            raise

    def read(self, n: int) -> Block:
        while self.queue:
            if block := self._in_turn(min(n, BLOCK_ELEMENTS)):
                return self.step.masked(block)
            self.queue.popleft().input.close()
        return EMPTY

    def _in_turn(self, n: int) -> Block:
        """Up to `n` elements, and none from the turn of a lane that has ended on."""
        width, first = len(self.queue), self.queue[0].input
        n = min(n, width * (first.left or len(first.more(-(-n // width)))))
        lanes = list(self.queue)[:n]
        for i, lane in enumerate(lanes):
            n = min(n, lane.input.ensure(len(range(i, n, width))) * width + i) if i < n else n
        parts = [lane.input.read(len(range(i, n, width))) for i, lane in enumerate(lanes[:n])]
        for lane, part in zip(lanes, parts, strict=False):
            lane.count += len(part)
        self.queue.rotate(-n)
        return mingle(parts, np.arange(n) % width)

    def state(self) -> State:
        return {LANES: [(lane.number, lane.count, lane.input.state()) for lane in self.queue]}

    def close(self) -> None:
        for lane in self.queue:
            lane.input.close()
