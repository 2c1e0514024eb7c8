"""What becomes of the failures among elements that a step leaves out, as `batch` does a short last batch."""

import logging
from collections.abc import Iterable

from torch_poc.core.context import Context
from torch_poc.core.cursor import Cursor
from torch_poc.core.errors import DataError, Failure, annotate
from torch_poc.core.node import UNKNOWN, Step
from torch_poc.core.selection import ALL, Picker, Selection

log = logging.getLogger("torch_poc")


class Forgiving(Context):
    """The context of the steps before an `ignore_errors`."""

    __slots__ = ()


def fault_among(failures: Iterable[Failure], step: Step, ctx: Context) -> Exception | None:
    """The error that `step` must raise, since it may have cut the stream short. The others are logged.

    It cannot be an element: `skip` would not count it. A bad element that is left out anyway loses nothing.
    """
    for failure in failures:
        cuts = isinstance(failure.error, DataError | FileNotFoundError) and step.input.cardinality() == UNKNOWN
        if not failure.damage or (cuts and not isinstance(ctx, Forgiving)):
            return annotate(failure.error, f"among the elements that {step.label()} leaves out")
        log.warning("%s leaves out an element that has this error: %r", step.label(), failure.error)
    return None


class Breakable(Cursor):
    """A cursor whose stream may break off with an error, which `skip` and `shard` must not pass over."""

    selection = ALL
    fault: Exception | None = None
    """For `read` to raise, once the elements before it are out."""

    def picked(self, selection: Selection, passed: int, by_skipping: bool = False) -> Cursor:
        self.selection = selection
        return Picker(self, selection, passed, by_skipping)

    def break_off(self, error: Exception, position: int) -> list[Failure]:
        """The last element, if anyone will take the one at `position`; else the error is kept as `fault`."""
        if self.selection.count(position + 1) > self.selection.count(position):
            return [Failure(error, damage=False)]
        self.fault = error
        return []
