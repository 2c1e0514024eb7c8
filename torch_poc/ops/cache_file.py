"""A cache's file: a header, chunks of pickled elements, a table of the chunks, and that table's place.

It is written as `<name>.partial`, under a lock, and gets its name only once it is whole.
"""

import fcntl
import os
import struct
import zlib
from bisect import bisect_right
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch

from torch_poc.core.block import Objects
from torch_poc.core.errors import DataError
from torch_poc.runtime import parcel

_MAGIC = b"torch_poc cache 1\n"
_TAIL = struct.Struct("<QI")
"""The table's offset and CRC. Its rows are a chunk's first element, offset and CRC, and a last row ends them."""


def _on_host(value: Any) -> None:
    if isinstance(value, torch.Tensor) and not value.is_cpu:
        raise TypeError(f"cache: a file cannot hold a tensor on {value.device}. Cache before moving to a device.")


class FileWriter:
    def __init__(self, path: str, file: BinaryIO, fingerprint: str) -> None:
        self.path, self.file, self.pid = path, file, os.getpid()
        self.table: list[tuple[int, int, int]] = []
        self.count, self.whole = 0, False
        file.truncate(0)
        self._write(_MAGIC + fingerprint.encode())

    @classmethod
    def claim(cls, path: str, fingerprint: str) -> "FileWriter | None":
        """A writer, unless another pass is writing the file or has just written it."""
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        file = open(f"{path}.partial", "ab", buffering=0)  # noqa: SIM115
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.path.samestat(os.fstat(file.fileno()), os.stat(file.name)):  # Its last holder may have renamed it.
                if not os.path.exists(path):
                    return cls(path, file, fingerprint)
                os.unlink(file.name)
        except (BlockingIOError, FileNotFoundError):
            pass
        file.close()
        return None

    def _write(self, data: bytes) -> None:
        view = memoryview(data)
        while view:
            view = view[self.file.write(view) :]

    def add(self, results: list[Any]) -> None:
        data = parcel.dumps(results, _on_host)
        self.table.append((self.count, self.file.tell(), zlib.crc32(data)))
        self._write(data)
        self.count += len(results)

    def finish(self) -> None:
        table = np.array([*self.table, (self.count, self.file.tell(), 0)], "<i8").tobytes()
        self._write(table + _TAIL.pack(self.file.tell(), zlib.crc32(table)))
        os.fsync(self.file.fileno())
        os.replace(self.file.name, self.path)
        self.whole = True

    def close(self) -> None:
        if not self.file.closed and self.pid == os.getpid():
            if not self.whole:
                Path(self.file.name).unlink(missing_ok=True)
            fcntl.flock(self.file, fcntl.LOCK_UN)  # Closing is not enough where a forked worker has the file too.
        self.file.close()


class CacheFile:
    def __init__(self, file: BinaryIO, fingerprint: str) -> None:
        self.file, size = file, os.fstat(file.fileno()).st_size
        if file.read(len(_MAGIC)) != _MAGIC or size < len(_MAGIC) + _TAIL.size:
            raise DataError(f"cache: {file.name} exists, and is no cache file. Choose another name.")
        if file.read(len(fingerprint)) != fingerprint.encode():
            raise DataError(f"cache: {file.name} holds another pipeline's elements. Delete it, or choose another name.")
        start, checksum = _TAIL.unpack(os.pread(file.fileno(), _TAIL.size, size - _TAIL.size))
        table = np.frombuffer(self._checked(start, size - _TAIL.size, checksum), "<i8")
        self.firsts, self.offsets, self.checksums = table.reshape(-1, 3).T.tolist()
        self.length: int = self.firsts[-1]
        self.number, self.chunk = -1, list[Any]()

    @classmethod
    def open(cls, path: str, fingerprint: str) -> "CacheFile | None":
        if not os.path.exists(path):
            return None
        file = open(path, "rb")  # noqa: SIM115
        try:
            return cls(file, fingerprint)
        except BaseException:
            file.close()
            raise

    def _checked(self, start: int, stop: int, checksum: int) -> bytes:
        if start < stop:
            self.file.seek(start)
            if zlib.crc32(data := self.file.read(stop - start)) == checksum:
                return data
        raise DataError(f"cache: {self.file.name} is damaged before byte {stop}. Delete it, and it is written again.")

    def read(self, start: int, n: int) -> Objects:
        if (i := bisect_right(self.firsts, start) - 1) != self.number:
            data = self._checked(self.offsets[i], self.offsets[i + 1], self.checksums[i])
            self.number, self.chunk = i, parcel.loads(data, ())
        return Objects.of(self.chunk[start - self.firsts[i] : start - self.firsts[i] + n])

    def close(self) -> None:
        self.file.close()
