"""cache: keeps the first whole pass, and serves later ones from it."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch_poc.core.block import EMPTY, Block, Index, Objects
from torch_poc.core.collate import Allocator, heap
from torch_poc.core.context import Context
from torch_poc.core.copies import gathered
from torch_poc.core.cursor import BLOCK_ELEMENTS, Ahead, Cursor, Loading, Relay, State
from torch_poc.core.node import NEUTRAL, Step
from torch_poc.ops.cache_file import CacheFile, FileWriter


class _Writer(Protocol):
    def add(self, results: list[Any]) -> None: ...

    def finish(self) -> None: ...

    def close(self) -> None: ...


class _Memory:
    results: list[Any] | None = None


_memories: "weakref.WeakValueDictionary[str, _Memory]" = weakref.WeakValueDictionary()


@dataclass(frozen=True, eq=False, repr=False)
class Cache(Step):
    """Its input always runs as in epoch 0, so the stream is the same whether or not the cache is full."""

    name = "cache"
    keeps_elements = True
    filename: str | None = field(default=None, metadata=NEUTRAL)
    _key: str = field(default="", metadata=NEUTRAL)
    """Names its memory, which the copies that a plan makes of this node share."""

    def __post_init__(self) -> None:
        vars(self)["memory"] = _memories.setdefault(self._key + self.input.fingerprint, _Memory())

    def __getstate__(self) -> dict[str, Any]:
        return self.arguments()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.__post_init__()

    def open(self, ctx: Context, state: State) -> Cursor:
        count, inner = state or (0, None)
        memory: _Memory = vars(self)["memory"]
        if memory.results is not None:
            return _Serving(_InMemory(memory.results), count)
        if self.filename is not None and (file := CacheFile.open(self.filename, self.fingerprint)):
            return _Serving(file, count)
        # A checkpoint from a full cache has only a count.
        input = Loading(
            ctx._replace(frozen=ctx, guards=()).open(self.input, Ahead(None, count) if inner is None else inner)
        )
        return _Filling(self, input, count)

    def writer(self) -> _Writer | None:
        if self.filename is None:
            return _MemoryWriter(vars(self)["memory"])
        return FileWriter.claim(self.filename, self.fingerprint)


class _MemoryWriter:
    def __init__(self, memory: _Memory) -> None:
        self.memory, self.results = memory, list[Any]()

    def add(self, results: list[Any]) -> None:
        self.results += gathered(results)

    def finish(self) -> None:
        self.memory.results = self.results

    def close(self) -> None:
        self.results = []


class _InMemory:
    def __init__(self, results: list[Any]) -> None:
        self.results, self.length = results, len(results)

    def read(self, start: int, n: int) -> Block:
        return _Kept(Objects.of(self.results[start : start + min(n, BLOCK_ELEMENTS)]))

    def close(self) -> None:
        pass


class _Kept(Block):
    """The cache's own elements, which are copied as they are loaded."""

    sound = True

    def __init__(self, originals: Objects) -> None:
        self.originals, self.failures = originals, originals.failures

    def __len__(self) -> int:
        return len(self.originals)

    def __getitem__(self, index: Index) -> "_Kept":
        return _Kept(self.originals[index])

    def load(self, allocate: Allocator = heap) -> Objects:
        return Objects(gathered(self.originals.items), self.failures)

    def borrowed(self) -> Objects:
        return self.originals

    @property
    def nbytes(self) -> int:
        return self.originals.nbytes

    def joined(self, blocks: Sequence["_Kept"]) -> "_Kept":
        return _Kept(EMPTY.joined([block.originals for block in blocks]))

    def __reduce__(self) -> tuple[Any, ...]:
        return self.originals.__reduce__()


class _Filling(Relay):
    """Only a pass that runs from the first element to the end, without a passing fault, is kept."""

    input: Loading

    def __init__(self, step: Cache, input: Loading, count: int) -> None:
        self.step, self.input, self.count = step, input, count
        self.writer: _Writer | None = None
        self.unclaimed = not count

    def read(self, n: int) -> Block:
        if self.unclaimed:
            self.writer, self.unclaimed = self.step.writer(), False
        block = self.input.read(n)
        self.count += len(block)
        if self.writer is None:
            return block
        if block and all(failure.damage for failure in block.failures.values()):
            self.writer.add(block.results())
            return block
        if not block:
            self.writer.finish()
        self.writer.close()
        self.writer = None
        return block

    def skip(self, n: int) -> int:
        if self.unclaimed or self.writer is not None:
            return super().skip(n)
        skipped = self.input.skip(n)
        self.count += skipped
        return skipped

    def state(self) -> State:
        return self.count, self.input.state()

    def close(self) -> None:
        if self.writer is not None:
            self.writer.close()
        self.input.close()


class _Serving(Cursor):
    def __init__(self, kept: _InMemory | CacheFile, count: int) -> None:
        self.kept, self.count = kept, count

    def read(self, n: int) -> Block:
        if self.count >= self.kept.length:
            return EMPTY
        block = self.kept.read(self.count, n)
        self.count += len(block)
        return block

    def skip(self, n: int) -> int:
        n = max(0, min(n, self.kept.length - self.count))
        self.count += n
        return n

    def state(self) -> State:
        return self.count, None

    def close(self) -> None:
        self.kept.close()
