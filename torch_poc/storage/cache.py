"""A size-limited cache of downloaded chunks in a local folder, which any number of processes share."""

import fcntl
import hashlib
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

log = logging.getLogger("torch_poc")

_SUFFIX = ".tpchunk"
_LEDGER = "tpchunks.size"
_LEAST_BYTES = 4096
"""What a file takes on a disk."""


@contextmanager
def _locked(path: str) -> Iterator[int]:
    """The system frees the lock of a process that is killed."""
    fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX)
        yield fd
    finally:
        fcntl.flock(fd, fcntl.LOCK_UN)  # Closing would not do that while a forked child has the descriptor.
        os.close(fd)


@dataclass(frozen=True)
class Cache:
    """A chunk is a file that is locked while it is read or filled, and is whole if it has the right size."""

    folder: str
    most_bytes: int

    def read(self, key: str, size: int, start: int, end: int, download: Callable[[], bytes]) -> bytes:
        """A part of the chunk of `size` bytes that `key` stands for. One process downloads it, and others wait."""
        if max(size, _LEAST_BYTES) > self.most_bytes:
            return download()[start:end]
        os.makedirs(self.folder, exist_ok=True)
        path = os.path.join(self.folder, hashlib.blake2b(key.encode(), digest_size=16).hexdigest() + _SUFFIX)
        with _locked(path) as fd:
            if os.fstat(fd).st_size == size:
                os.utime(fd)
                return os.pread(fd, end - start, start)
            data = download()
            try:
                self._store(fd, data)
            except OSError as error:
                log.warning("the cache in %s cannot keep a download: %s", self.folder, error)
            return data[start:end]

    def _store(self, fd: int, data: bytes) -> None:
        size = max(len(data), _LEAST_BYTES)
        with _locked(os.path.join(self.folder, _LEDGER)) as ledger:
            # The ledger may count too much, never too little. Listing the folder sets it right.
            recorded = os.pread(ledger, 8, 0)
            used = int.from_bytes(recorded, "little") if recorded else self.most_bytes
            if used + size > self.most_bytes:
                used = self._evict(min(self.most_bytes - size, self.most_bytes * 15 // 16))
            os.pwrite(ledger, (used + size).to_bytes(8, "little"), 0)
            os.pwrite(fd, data, 0)

    def _evict(self, room: int) -> int:
        """Remove the chunks that were used longest ago until the rest fit in `room`, and return what those take."""
        chunks = []
        for entry in os.scandir(self.folder):
            with suppress(FileNotFoundError):
                if entry.name.endswith(_SUFFIX) and (status := entry.stat()).st_size:
                    chunks.append((status.st_mtime_ns, max(status.st_size, _LEAST_BYTES), entry.path))
        used = sum(size for _, size, _ in chunks)
        for _, size, path in sorted(chunks):
            if used <= room:
                break
            os.unlink(path)
            used -= size
        return used
