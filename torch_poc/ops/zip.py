"""zip and enumerate: streams side by side."""

from dataclasses import dataclass
from typing import Any

from torch_poc.core import tree
from torch_poc.core.block import EMPTY, Block, Columns, Zipped
from torch_poc.core.context import Context
from torch_poc.core.cursor import Buffer, Cursor, Relay, State
from torch_poc.core.node import INFINITE, UNKNOWN, Node, Step
from torch_poc.core.selection import Selection
from torch_poc.core.spec import Spec
from torch_poc.ops.branches import Fork, open_branches


@dataclass(frozen=True, eq=False, repr=False)
class Zip(Node):
    name = "zip"
    moves_only = True
    datasets: Any
    """A tree of nodes, which is the tree of each element."""

    def identity(self) -> dict[str, str]:
        return {"fields": repr([path for path, _ in tree.named_leaves(self.datasets)])}

    @property
    def indexable(self) -> bool:
        return all(node.indexable for node in self.inputs)

    def cardinality(self) -> int:
        lengths = {node.cardinality() for node in self.inputs}
        return 0 if 0 in lengths else UNKNOWN if UNKNOWN in lengths else min(lengths - {INFINITE}, default=INFINITE)

    def spec(self) -> Any:
        specs = [node.spec() for node in self.inputs]
        return None if any(spec is None for spec in specs) else tree.unflatten(self.datasets, specs)

    def select(self, ctx: Context, state: State, selection: Selection) -> Cursor:
        inputs = open_branches(ctx, dict(enumerate(self.inputs)), state, selection)
        return _ZipCursor([Buffer(input) for input in inputs], tree.map_leaves(lambda _: None, self.datasets))


class _ZipCursor(Fork[Buffer]):
    def __init__(self, inputs: list[Buffer], structure: Any) -> None:
        self.inputs, self.structure = inputs, structure

    def read(self, n: int) -> Block:
        for input in self.inputs:
            if not (n := min(n, input.fill(n))):
                return EMPTY
        return Zipped([input.read(n) for input in self.inputs], self.structure)

    def skip(self, n: int) -> int:
        for input in self.inputs:
            n = input.skip(n)
        return n

    def state(self) -> State:
        return [input.state() for input in self.inputs]


@dataclass(frozen=True, eq=False, repr=False)
class Enumerate(Step):
    name = "enumerate"
    moves_only = True
    start: int = 0

    @property
    def indexable(self) -> bool:
        return self.input.indexable

    def spec(self) -> Any:
        return None if (spec := self.input.spec()) is None else (Spec((), int), spec)

    def select(self, ctx: Context, state: State, selection: Selection) -> Cursor:
        inner, count = state or (None, 0)
        return _EnumerateCursor(ctx.open(self.input, inner, selection), selection, self.start, count)


class _EnumerateCursor(Relay):
    def __init__(self, input: Cursor, selection: Selection, start: int, count: int) -> None:
        self.input, self.selection, self.start, self.count = input, selection, start, count

    def read(self, n: int) -> Block:
        if not (block := self.input.read(n)):
            return EMPTY
        numbers = self.selection.indices(self.count, len(block)) + self.start
        self.count += len(block)
        return Zipped([Columns([numbers]), block])

    def skip(self, n: int) -> int:
        skipped = self.input.skip(n)
        self.count += skipped
        return skipped

    def state(self) -> State:
        return self.input.state(), self.count
