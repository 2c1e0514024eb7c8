"""Equal steps for ranks that cannot know each other's counts: they exchange flags, on the consumer's thread."""

from collections.abc import Callable

from torch.utils.data import get_worker_info

from torch_poc.core.block import EMPTY, Block
from torch_poc.core.cursor import Buffer, Cursor, Pacer, Relay, State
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
    """Gives only steps that the ranks have agreed on. Each says how many it has ready, so one flag serves many steps.

    The first step of an epoch needs no flag, so that one rank alone may peek at it.
    """

    input: Buffer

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
        self.agreed = self.steps
        """The step at which the next flag is due. A pass keeps it, since one rank alone may have to open anew."""
        self.donor: int
        self.saved: State
        inner, self.donor, self.saved = state or (None, step.rank, None)
        self.input, self.pacer = Buffer(open_own(inner)), Pacer()
        self.padding: Cursor | None = None
        """Reads the donor's part from its start, again and again. That is this rank's own, unless it is empty."""

    def read(self, n: int) -> Block:
        input = self.input
        if not (input.left or self.ended):
            input.hold(input.state(), self.pacer.read(input.input))
        if self.steps == self.agreed and not self.ended:
            first = self.fresh and not self.steps
            more = int(bool(input.left) or self._others_begin()) if first else self._agree(input.left)
            self.agreed, self.ended = self.agreed + more, not more
            if self.ended and input.left:
                message = "distribute: another rank has ended epoch %d after %d steps; rank %d leaves out its rest."
                log.warning(message, self.epoch, self.steps, self.step.rank)
        if self.ended:
            return EMPTY
        block = input.read(min(n, self.agreed - self.steps)) if input.left else self._pad()
        self.steps += len(block)
        return block

    def _agree(self, ready: int) -> int:
        if (channel := channel_named(self.step._channel)) is None:
            if not ready:
                raise _no_channel(self.step)
            return ready
        fewest, most = channel.span(ready, f"step {self.steps} of epoch {self.epoch}", self.fingerprint)
        return fewest if self.step.uneven == "drop" else most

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
        own = self.input.skip(n)
        return own + sum(len(self._pad()) for _ in range(n - own))

    def state(self) -> State:
        return self.input.state(), self.donor, self.padding.state() if self.padding else self.saved

    def close(self) -> None:
        self._rewind()
        self.input.close()
