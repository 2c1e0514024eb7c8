"""Equal steps for ranks that cannot know each other's counts: one flag a step, on the consumer's thread."""

from collections.abc import Callable

from torch.utils.data import get_worker_info

from torch_poc.core.block import EMPTY, Block
from torch_poc.core.cursor import Cursor, Relay, State
from torch_poc.core.node import Node
from torch_poc.ops.distribute import Distribute, log
from torch_poc.ops.repeat import Repeat
from torch_poc.runtime.ranks import channel_named


def check_flags(node: Node, step: Distribute) -> None:
    """Refuse a pass that needs flags and cannot exchange them. One with an endless `repeat` may never need one."""
    endless = any(isinstance(earlier, Repeat) and earlier.count is None for earlier in node.walk())
    if not endless and channel_named(step._channel) is None:
        raise _no_channel(step)


def _no_channel(step: Distribute) -> RuntimeError:
    fix = (
        "which the workers of torch's DataLoader cannot. Use tp.DataLoader"
        if get_worker_info() is not None
        else 'and this has no process group. Call it after init_process_group and without rank=, or use uneven="allow"'
    )
    return RuntimeError(
        f"distribute: for uneven={step.uneven!r} here, ranks must tell each other when they end, {fix}."
    )


class Even(Relay):
    """Gives one element at a time, once the ranks have agreed that there is another step.

    The first step of an epoch needs no flag, so that one rank alone may peek at it.
    """

    def __init__(
        self,
        step: Distribute,
        open_own: Callable[[State], Cursor],
        open_padding: Callable[[int, State], Cursor],
        state: State,
        where: tuple[str, int, int],
        fresh: bool,
    ) -> None:
        self.step, self.open_padding, self.fresh, self.ended = step, open_padding, fresh, False
        self.fingerprint, self.epoch, self.steps = where
        self.donor: int
        self.saved: State
        inner, self.donor, self.saved = state or (None, step.rank, None)
        self.input = open_own(inner)
        self.padding: Cursor | None = None
        """Reads the donor's part from its start, again and again. That is this rank's own, unless it is empty."""
        self.last: State = None
        """The position before an element that was read and left out."""

    def read(self, n: int) -> Block:
        if self.ended:
            return EMPTY
        mark, block = self.state(), self.input.read(1)
        fresh, self.fresh = self.fresh, False
        if not (bool(block) or self._others_begin() if fresh else self._agree(bool(block))):
            if block:
                message = "distribute: another rank has ended epoch %d after %d steps; rank %d leaves out its rest."
                log.warning(message, self.epoch, self.steps, self.step.rank)
            self.ended, self.last = True, mark
            return EMPTY
        self.steps += 1
        return block or self._pad()

    def _agree(self, has: bool) -> bool:
        if (channel := channel_named(self.step._channel)) is None:
            if not has:
                raise _no_channel(self.step)
            return True
        everyone, anyone = channel.span(has, f"step {self.steps} of epoch {self.epoch}", self.fingerprint)
        return bool(everyone if self.step.uneven == "drop" else anyone)

    def _others_begin(self) -> bool:
        found = bool(self._pad())
        self._rewind()
        if found and self.step.uneven == "drop":
            raise ValueError(
                f'distribute: rank {self.step.rank} gets no elements, so uneven="drop" would leave out all of them. '
                'Use fewer ranks, or uneven="pad".'
            )
        return found

    def _pad(self) -> Block:
        for attempt in range(self.step.world_size + 1):
            self.padding = self.padding or self.open_padding(self.donor, self.saved)
            if block := self.padding.read(1):
                return block
            self._rewind()
            self.donor = (self.donor + bool(attempt)) % self.step.world_size
        return EMPTY

    def _rewind(self) -> None:
        if self.padding is not None:
            self.padding.close()
        self.padding = self.saved = None

    def skip(self, n: int) -> int:
        """Only a restore skips, over steps that were agreed on."""
        own = self.input.skip(n) if n else 0
        return own + sum(len(self._pad()) for _ in range(n - own) if self.step.uneven == "pad")

    def state(self) -> State:
        return self.last or (self.input.state(), self.donor, self.padding.state() if self.padding else self.saved)

    def close(self) -> None:
        self._rewind()
        self.input.close()
