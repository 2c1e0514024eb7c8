"""Gives worker processes their devices."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch

from torch_poc.runtime import devices
from torch_poc.runtime.devices import DeviceLike

WorkerDevices: TypeAlias = "Sequence[DeviceLike] | Callable[[int], DeviceLike]"

_device: torch.device | None = None


def worker_device() -> torch.device | None:
    """The device of the worker that calls this; None outside a worker, or in one that was given none."""
    return _device


class Placement:
    """A `worker_init_fn` that makes a device the worker's own."""

    def __init__(self, choices: WorkerDevices) -> None:
        if isinstance(choices, str | torch.device):
            choices = [choices]
        if not callable(choices):
            choices = [devices.parse("worker_devices", choice) for choice in choices]
            if not choices:
                raise ValueError('worker_devices: name at least one device, as in ["cuda:0"].')
        self.choices = choices

    def device(self, worker: int) -> torch.device:
        choices = self.choices
        return devices.parse("worker_devices", choices(worker) if callable(choices) else choices[worker % len(choices)])

    def __call__(self, worker: int) -> None:
        global _device
        _device = devices.usable(f"worker {worker}", self.device(worker))
        if _device.type == "cuda":
            torch.cuda.set_device(_device)


def place_workers(devices: WorkerDevices) -> Callable[[int], None]:
    """A `worker_init_fn` for torch's own DataLoader that gives each worker a device.

    Workers on a GPU need `multiprocessing_context="spawn"`.

    Args:
        devices: Devices that the workers take in turn, or a function from a worker's id to its device.
    """
    return Placement(devices)
