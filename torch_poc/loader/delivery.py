"""Where a loader's batches go: to a device, into page-locked memory, or nowhere."""

import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data._utils.pin_memory import pin_memory

from torch_poc.core.collate import Allocator, heap
from torch_poc.runtime.parcel import Parcel
from torch_poc.runtime.staging import Shelf
from torch_poc.runtime.transfer import Arrival, Transfer, transfer_to

if TYPE_CHECKING:
    from torch_poc.loader import DataLoader


class _Stay(Transfer):
    def __init__(self) -> None:
        super().__init__(torch.device("cpu"), elements=False)

    def _moved(self, value: Any, staged: Sequence[torch.Tensor] = ()) -> Any:
        return value


def pinned(value: Any, index: int) -> Any:
    with torch.accelerator.device_index(index):
        return pin_memory(value)


def home_gpu(loader: "DataLoader[Any]") -> int:
    """The GPU of the thread that made the loader, or if CUDA was not in use by then, of this one."""
    return torch.accelerator.current_device_index() if loader._home is None else loader._home


class _Pin(_Stay):
    """Into torch's own page-locked memory, which knows when a user's non-blocking copy from it is done."""

    def __init__(self, index: int) -> None:
        super().__init__()
        self._index = index
        self._thread = ThreadPoolExecutor(1, "torch_poc-pin", torch.accelerator.set_device_index, (index,))

    def send(self, make: Callable[[Allocator], Any]) -> Arrival:
        value = pinned(make(heap), self._index)
        return lambda: value

    def forward(self, parcel: Parcel) -> Arrival:
        return self._thread.submit(lambda: pin_memory(parcel.open())).result

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)


def can_pin(asked: bool) -> bool:
    if asked and not torch.accelerator.is_available():
        warnings.warn("'pin_memory' is set, but there is no accelerator, so memory is not pinned.", stacklevel=5)
        return False
    return asked


def delivery(loader: "DataLoader[Any]", shelf: Shelf) -> Transfer:
    if loader.device is not None:
        return transfer_to("DataLoader", loader.device, shelf)
    return _Pin(home_gpu(loader)) if can_pin(loader.pin_memory) else _Stay()
