"""Chooses how many workers run, by trying neighbouring counts and keeping what is faster."""

import math
from dataclasses import dataclass
from time import perf_counter

from torch_poc.runtime.resources import usable_cpus

MOST_THREADS, MOST_PROCESSES = 128, 64
_STRETCH_SECONDS = 0.1
_GAIN = 1.04
"""What a trial must gain to be kept; less is noise."""
_CONTENT = 0.02
"""The share of its time that a reader may spend waiting before more workers are tried."""


@dataclass
class Load:
    """What was seen over a stretch of time at one width. All but the first are seconds."""

    elements: int = 0
    wall: float = 0.0
    stalled: float = 0.0
    """That the reader spent getting elements."""
    busy: float = 0.0
    """That tasks took, added up."""
    cpu: float = 0.0
    """Of processor time within that."""


def first_width() -> int:
    """A processor is left for the training loop, where there are enough."""
    cpus = math.ceil(usable_cpus())
    return min(cpus - (cpus > 4), 16)


class Tuner:
    """A width is a number of workers. At 0 the reader does the work itself, which wins where that is trivial.

    Args:
        threads: Whether workers share the GIL, so that they may be at their limit with a single processor busy.
    """

    def __init__(self, width: int, least: int, most: int, threads: bool) -> None:
        self.least, self.most = least, most
        self.width = self.best = max(least, min(width, most))
        self._cpus = usable_cpus()
        self._crowded = 0.5 if threads else 0.7 * self._cpus
        self._rate = 0.0
        self._trials: list[int] = []
        self._tried: set[int] = set()
        self._rest, self._pause = 0.0, 0.25

    def observe(self, load: Load) -> None:
        """Take in what the current width gave, and set the next."""
        rate = load.elements / load.wall
        if self.width == self.best:
            self._rest -= load.wall
            if self._rest > 0:
                return
            self._tried = {self.width}
            self._rate, self._trials = rate, self._neighbours(load)
        elif rate > _GAIN * self._rate and (self.width < self.best or load.cpu < 1.15 * self._cpus * load.wall):
            self.best, self._rate, self._trials = self.width, rate, self._neighbours(load)
        self._trials = [width for width in self._trials if width not in self._tried]
        self.width = self._trials[0] if self._trials else self.best
        self._tried.add(self.width)
        if not self._trials:  # Settled. Look again ever more rarely, since the work may change.
            self._rest, self._pause = self._pause, min(4 * self._pause, 60.0)

    def _neighbours(self, load: Load) -> list[int]:
        """The widths that might be faster, the likeliest first. A trial can last an epoch, so none is hopeless."""
        width, used = self.width, load.cpu / load.wall
        # Where workers wait for a processor, or for the GIL, the time that a task took overstates its work.
        work = load.cpu if used > self._crowded else load.busy
        waits, brief = load.stalled > _CONTENT * load.wall, load.wall < 1
        found = []
        # Handing work over can cost more than the work itself, even if the reader never waits for it.
        hope = 2.5 if brief and load.cpu > load.busy / 8 else 1.1
        if width and (waits or brief) and work + load.wall - load.stalled < hope * load.wall:
            found.append(0)
        if waits and (used < 0.9 * self._cpus or not width):
            # Workers that mostly wait are multiplied until the reader, or half the processors, would be busy.
            room = min(self._cpus / 2 / (used + 1e-9), load.wall / (load.wall - load.stalled + 1e-9), 16)
            found.append(max(2, 2 * width, int(room * min(width, 2 * load.busy / load.wall))))
            found.append(math.floor(self._cpus) if width < self._cpus else width + width // 2)
        if waits and width > 1 and work < (1.5 if brief else 0.95) * (width // 2) * load.wall:
            found.append(width // 2)
        return [max(self.least, min(width, self.most)) for width in found]


class Meter:
    """Cuts a reader's time into stretches that are long enough to judge, and hands them to a tuner."""

    def __init__(self, tuner: Tuner) -> None:
        self.tuner = tuner
        self._restart(2 * tuner.width)

    def _restart(self, unsettled: int) -> None:
        self._load, self._tasks, self._width = Load(), -unsettled, self.tuner.width
        self._start = perf_counter()

    def note(self, elements: int, stalled: float, busy: float, cpu: float, in_flight: int) -> None:
        """A task's result was delivered. Those `in_flight` were handed out at the width so far."""
        self._tasks += 1
        if self._tasks <= 0:
            self._start = perf_counter()
            return
        load = self._load
        load.elements += elements
        load.stalled += stalled
        load.busy += busy
        load.cpu += cpu
        load.wall = perf_counter() - self._start
        if load.wall > _STRETCH_SECONDS and self._tasks >= 2 * self._width + 2:
            if self._width == self.tuner.width:  # Another cursor of the same step may have moved on.
                self.tuner.observe(load)
            self._restart(0 if self._width == self.tuner.width else in_flight + self.tuner.width)
