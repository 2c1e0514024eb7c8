"""Call trees of timed work. Each thread and each worker writes to a tree of its own, so none needs a lock."""

import os
import threading
from collections.abc import Callable, Hashable, Mapping
from time import perf_counter, thread_time
from typing import Any, TypeVar

from torch.autograd import profiler

T = TypeVar("T")

_IDLE_SHARE, _CHECK_EVERY = 0.02, 16
"""The processor's clock costs two system calls. So a span that is hardly ever idle reads it only now and then."""


class Span:
    """The total of all the calls at one place of a call tree, the calls inside them included.

    Attributes:
        key: What ran: a stage, the class of a block that was loaded, or the name of a part of the loader.
        stage: The nearest stage around it. In a worker there is none.
        keys: The key for each node, as far as this thread may meet its blocks.
        idle: The part of `seconds` in which the thread did not compute.
    """

    __slots__ = ("calls", "idle", "inner", "key", "keys", "outer", "seconds", "stage")

    def __init__(self, key: Any, stage: Any, keys: Mapping[Any, Any], outer: "Span | None" = None) -> None:
        self.key, self.stage, self.keys, self.outer = key, stage, keys, outer
        self.inner: dict[Hashable, Span] = {}
        self.calls, self.seconds, self.idle = 0, 0.0, 0.0

    def child(self, key: Hashable, stage: Any = None) -> "Span":
        if (span := self.inner.get(key)) is None:
            span = self.inner[key] = Span(key, stage or self.stage, self.keys, self)
        return span

    def own(self) -> tuple[float, float]:
        """Its seconds and its idle seconds, without those of the calls inside."""
        inner = list(self.inner.values())
        seconds = max(0.0, self.seconds - sum(span.seconds for span in inner))
        return seconds, min(seconds, max(0.0, self.idle - sum(span.idle for span in inner)))

    def readings(self) -> tuple[Any, ...]:
        """The tree as plain values, for `add` in another process."""
        return self.seconds, self.idle, {key: span.readings() for key, span in self.inner.items()}

    def add(self, readings: Any, rename: Callable[[Any], Hashable]) -> None:
        seconds, idle, inner = readings
        self.seconds += seconds
        self.idle += idle
        for key, part in inner.items():
            self.child(rename(key)).add(part, rename)


class _Here(threading.local):
    span: Span | None = None


here = _Here()
os.register_at_fork(after_in_child=lambda: setattr(here, "span", None))


def timed(span: Span, fn: Callable[..., T], *arguments: Any) -> T:
    """`fn(*arguments)`, counted in `span`; and a range of the trace, if `torch.profiler` is recording one."""
    outer, here.span = here.span, span
    cpu = thread_time() if span.idle > _IDLE_SHARE * span.seconds or not span.calls % _CHECK_EVERY else None
    start = perf_counter()
    try:
        if profiler._is_profiler_enabled and span.stage is not None:
            with profiler.record_function(span.stage.range_name(span)):
                return fn(*arguments)
        return fn(*arguments)
    finally:
        seconds = perf_counter() - start
        span.calls += 1
        span.seconds += seconds
        if cpu is not None:
            span.idle += max(0.0, seconds - (thread_time() - cpu))
        here.span = outer
