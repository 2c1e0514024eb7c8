"""Puts timers around the engine's methods while a profile is open, and takes them off again.

So the engine holds no timers, and costs the same as if there were no profiler. Blocks keep their classes.
"""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial, wraps
from time import perf_counter, thread_time
from typing import Any

from torch_poc.core.block import Block, Objects
from torch_poc.core.node import Node
from torch_poc.iterator import Iterator as PipelineIterator
from torch_poc.iterator.passes import Pass
from torch_poc.loader import DataLoader
from torch_poc.loader.fetching import InWorkers
from torch_poc.loader.reading import ReadBatches, Reader, _Collate
from torch_poc.loader.samples import SampleIterator
from torch_poc.loader.sampling import Indices
from torch_poc.ops.interleave import Interleave
from torch_poc.profile.cursors import Watched, handed
from torch_poc.profile.recorder import COLLATE, DATASET, DELIVERY, SAMPLER, START, Recorder
from torch_poc.profile.spans import Span, here, timed
from torch_poc.profile.stages import Stage
from torch_poc.runtime.pool import ProcessPool
from torch_poc.runtime.worker import Job

Method = Callable[..., Any]

_recorders: dict[int, Recorder] = {}
"""The open profiles, by the id of the owner of their passes."""
_originals: dict[tuple[type, str], Method] = {}
_changing = threading.Lock()
_metered_by: set[int] = set()
os.register_at_fork(after_in_child=_recorders.clear)


@contextmanager
def recording(recorder: Recorder) -> Iterator[None]:
    with _changing:
        if _recorders.setdefault(id(recorder.owner), recorder) is not recorder:
            raise RuntimeError("profile: this dataset or loader is being profiled already.")
        _install()
    recorder.open, recorder.began = True, perf_counter()
    try:
        yield
    finally:
        recorder.open = False
        with _changing:
            _recorders.pop(id(recorder.owner), None)
            while _originals and not _recorders:
                (cls, name), method = _originals.popitem()
                setattr(cls, name, method)


def _install() -> None:
    _put(PipelineIterator, "_bind", partial(_starting, lambda _, dataset, plan: plan.owner))
    _put(PipelineIterator, "_offer", _offering)
    _put(DataLoader, "__iter__", partial(_starting, lambda loader: loader._runner().owner))
    _put(Pass, "__init__", _opening)
    _put(Interleave, "inner", _adopting)
    _put(SampleIterator, "__next__", _delivering)
    _put(ProcessPool, "submit", _submitting)
    _put(ProcessPool, "close", partial(_part, START))
    _put(ReadBatches, "_begin", partial(_part, START))
    _put(Indices, "draw", partial(_part, SAMPLER))
    _put(Reader, "fetch", partial(_part, DATASET))
    _put(_Collate, "__call__", partial(_part, COLLATE))
    _time_blocks(Block)


def _time_blocks(base: type[Any]) -> None:
    """`Block.batches` itself is not timed: it only stacks, which is the work of the step that called it."""
    for cls in base.__subclasses__():
        for name in ("load", "batches"):
            if name in vars(cls) and cls is not Objects:
                _put(cls, name, _loading)
        _time_blocks(cls)


def _put(cls: type, name: str, around: Callable[[Method], Method]) -> None:
    if (cls, name) not in _originals:
        method = _originals[cls, name] = vars(cls)[name]
        setattr(cls, name, wraps(method)(around(method)))


def _starting(owner_of: Method, method: Method) -> Method:
    def call(*arguments: Any, **named: Any) -> Any:
        if (recorder := _recorders.get(id(owner_of(*arguments)))) is None:
            return method(*arguments, **named)
        return _waited(recorder, START, partial(method, **named), *arguments)

    return call


def _offering(method: Method) -> Method:
    def offer(self: PipelineIterator[Any]) -> Any:
        if (recorder := _recorders.get(id(self._bound and self._bound[1].owner))) is not None:
            if self._pass is None or self._pass in recorder.passes:
                return _waited(recorder, recorder.loop, method, self)
            recorder.missed = True
        return method(self)

    return offer


def _waited(recorder: Recorder, part: str | Stage, method: Method, *arguments: Any) -> Any:
    outer = here.span
    span = outer if outer is not None and outer.keys is recorder.waits.keys else recorder.waits
    return timed(span.child(part), method, *arguments)


def _opening(method: Method) -> Method:
    def open(self: Pass, plan: Any, *arguments: Any, **named: Any) -> None:
        if (recorder := _recorders.get(id(plan.owner))) is None:
            method(self, plan, *arguments, **named)
            return
        recorder.loop.adopt(plan.node, 0)
        recorder.passes.add(self)
        _waited(recorder, START, partial(method, wrap=partial(Watched, recorder), **named), self, plan, *arguments)

    return open


def _adopting(method: Method) -> Method:
    """An inner dataset may be made and read on threads where no span says whose it is."""

    def inner(step: Interleave, element: Any) -> Any:
        for recorder in list(_recorders.values()):
            if (stage := recorder.loop.stages.get(step)) is not None:
                if here.span is None:
                    node = timed(stage.lane(threading.get_ident()).child(stage), method, step, element)
                else:
                    node = method(step, element)
                stage.adopt(node)
                return node
        return method(step, element)

    return inner


def _delivering(method: Method) -> Method:
    def next(self: SampleIterator) -> Any:
        for recorder in list(_recorders.values()):
            if recorder.loader is not None and self in recorder.loader._runner().iterators:
                stage = recorder.loop.parts[DELIVERY]
                batch = timed(recorder.waits.child(stage), method, self)
                stage.elements += 1
                # The last task was given out a moment ago, in place of this batch.
                if isinstance(batches := self._epoch.batches, InWorkers) and len(batches.tasks) > 1:
                    done = sum([task.ticket.parcel is not None for task in batches.tasks])
                    stage.fullness += min(1.0, done / (len(batches.tasks) - 1))
                    stage.looks += 1
                return batch
        return method(self)

    return next


def _part(name: str, method: Method) -> Method:
    def call(*arguments: Any) -> Any:
        return method(*arguments) if (outer := here.span) is None else timed(outer.child(name), method, *arguments)

    return call


def _loading(method: Method) -> Method:
    def load(block: Block, *arguments: Any, **named: Any) -> Any:
        if (outer := here.span) is None:
            if (stage := handed.get(block)) is None:
                return method(block, *arguments, **named)
            outer = stage.lane(threading.get_ident())
        step = getattr(block, "step", None)
        if step is not None and step is getattr(outer.key, "node", None):  # A step that loads its own block.
            return method(block, *arguments, **named)
        key = outer.keys.get(step, type(block)) if isinstance(step, Node) else type(block)
        return timed(outer.child(key), partial(method, **named) if named else method, block, *arguments)

    return load


def _submitting(method: Method) -> Method:
    def submit(pool: ProcessPool, *arguments: Any, **named: Any) -> Any:
        if (span := here.span) is not None and span.stage is not None:
            named["probe"] = _Probe(span.stage, pool.known)
        return method(pool, *arguments, **named)

    return submit


@contextmanager
def _meter(job: Job) -> Iterator[list[Any]]:
    """Around a task, in a worker. Its timers stay on, since taking them off would cost more than they do."""
    start, cpu, first = perf_counter(), thread_time(), os.getpid() not in _metered_by
    if first:
        _metered_by.add(os.getpid())
        _install()
    readings: list[Any] = [start if first else None]
    span = here.span = Span(None, None, {node: number for number, node in enumerate(job.known)})
    try:
        yield readings
    finally:
        here.span, span.seconds = None, perf_counter() - start
        span.idle = span.seconds - (thread_time() - cpu)
        readings.append(span.readings())


class _Probe:
    """Goes with one task, and adds what the worker measured to the stage that sent it."""

    meter = staticmethod(_meter)

    def __init__(self, stage: Stage, known: Sequence[Node]) -> None:
        self.stage, self.known, self.sent = stage, known, perf_counter()

    def add(self, readings: list[Any]) -> None:
        (first_began, tree), stage = readings, self.stage
        stage.in_processes = True
        lane = stage.lane("processes")
        lane.add(tree, lambda key: stage.stages.get(self.known[key], stage) if type(key) is int else key)
        if first_began is not None:  # Until then the worker was starting. All processes share this clock.
            late = max(0.0, first_began - self.sent)
            lane.add((late, 0.0, {START: (late, 0.0, {})}), str)
