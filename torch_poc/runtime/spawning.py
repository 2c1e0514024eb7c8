"""Takes a job to a process that is spawned rather than forked."""

import io
import pickle
import sys
from contextvars import ContextVar
from multiprocessing.reduction import ForkingPickler
from types import FunctionType
from typing import Any

import cloudpickle
import numpy as np
import torch

from torch_poc.runtime.shared import Mapping, SharedFile
from torch_poc.runtime.staging import aligned

_FILE_BYTES = 1 << 46


class Shipped:
    """An argument of new processes, whose `value` each of them gets. A fork takes it as it is.

    Otherwise it travels in a shared file. So starting a process never waits for it to read a pipe, lambdas work,
    and tensors lie in memory once for all processes, yet not in /dev/shm, where torch would move them.
    """

    def __init__(self, value: Any) -> None:
        self.value = value
        self._file: SharedFile | None = None
        self._size = 0
        self._stored: dict[int, tuple[int, torch.UntypedStorage]] = {}

    def _append(self, data: Any) -> int:
        assert self._file is not None
        offset, size = self._size, aligned(len(data) + 1, 1 << 16)
        Mapping(self._file, offset, size).view()[: len(data)] = data
        self._size += size
        return offset

    def store(self, storage: torch.UntypedStorage) -> int:
        """The offset of a storage's bytes in the file."""
        if storage._cdata not in self._stored:
            data = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy()
            self._stored[storage._cdata] = self._append(data), storage
        return self._stored[storage._cdata][0]

    def __reduce__(self) -> tuple[Any, ...]:
        self._file = self._file or SharedFile.create(_FILE_BYTES)
        _Pickler(stream := io.BytesIO(), self).dump(self.value)
        data = np.frombuffer(stream.getbuffer(), np.uint8)
        return _unship, (self._file, self._append(data), len(data))


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, stream: io.BytesIO, shipped: Shipped) -> None:
        super().__init__(stream)
        self.shipped = shipped

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.UntypedStorage) and value.device.type == "cpu" and not value.is_shared():
            return _storage, (self.shipped.store(value), value.nbytes())
        if reducer := ForkingPickler._extra_reducers.get(type(value)):  # type: ignore[attr-defined]
            return reducer(value)
        main = sys.modules["__main__"]
        named = isinstance(value, type | FunctionType) and getattr(main, value.__qualname__, None) is value
        # A script's own classes and functions go by name, as to torch's workers. A notebook's have to be copied.
        return NotImplemented if named and hasattr(main, "__file__") else super().reducer_override(value)


_arriving: ContextVar[SharedFile] = ContextVar("arriving")


def _storage(offset: int, size: int) -> torch.UntypedStorage:
    memory = Mapping(_arriving.get(), offset, size + 1, private=True).view()
    return torch.from_numpy(memory[:size]).untyped_storage()


def _unship(file: SharedFile, offset: int, size: int) -> Shipped:
    _arriving.set(file)
    return Shipped(pickle.loads(Mapping(file, offset, size).view().data))
