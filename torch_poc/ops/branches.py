"""What steps with several inputs share."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any, Generic, TypeVar

from torch_poc.core.context import Context
from torch_poc.core.cursor import Cursor, State
from torch_poc.core.node import Node
from torch_poc.core.selection import ALL, Selection

C = TypeVar("C", bound=Cursor)


def branch(ctx: Context, name: int | str) -> Context:
    return ctx._replace(branch=(*ctx.branch, name))


def open_branches(
    ctx: Context, nodes: Mapping[Any, Node], states: Sequence[State] | None, selection: Selection = ALL
) -> list[Cursor]:
    """A cursor for each named input. If one cannot be opened, none stays open."""
    with ExitStack() as opened:
        cursors = []
        for (name, node), state in zip(nodes.items(), states or [None] * len(nodes), strict=True):
            cursors.append(branch(ctx, name).open(node, state, selection))
            opened.callback(cursors[-1].close)
        opened.pop_all()
    return cursors


class Fork(Cursor, Generic[C]):
    """A cursor with several inputs."""

    inputs: list[C]

    def close(self) -> None:
        for input in self.inputs:
            input.close()
