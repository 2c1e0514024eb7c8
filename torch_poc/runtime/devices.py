"""Names devices, and finds what in a value can move to one."""

import multiprocessing
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import torch
from torch.utils.data import get_worker_info

from torch_poc.core import tree
from torch_poc.core.spec import torch_dtype

DeviceLike: TypeAlias = "str | int | torch.device"

FORK_ADVICE = (
    "CUDA cannot be used in a forked worker. To have batches delivered on the GPU, use "
    'tp.DataLoader(..., device="cuda"). To run CUDA code in workers, give them devices: '
    'tp.DataLoader(..., worker_devices=["cuda:0"]), or torch\'s DataLoader with multiprocessing_context="spawn" '
    'and worker_init_fn=tp.place_workers(["cuda:0"]).'
)
_ATOMS = frozenset({str, bytes, int, float, bool, type(None)})


def parse(step: str, device: DeviceLike) -> torch.device:
    """ "gpu" means "cuda". With no index it is this thread's current GPU, once CUDA is initialised."""
    if isinstance(device, int):
        device = f"cuda:{device}"
    try:
        parsed = torch.device(device.lower().replace("gpu", "cuda") if isinstance(device, str) else device)
    except (RuntimeError, TypeError) as error:
        raise ValueError(f'{step}: {device!r} is not a device. Try "cpu", "cuda" or "cuda:1". ({error})') from None
    if parsed.type == "cuda" and parsed.index is None and torch.cuda.is_initialized():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu") if parsed.type == "cpu" else parsed


def usable(step: str, device: torch.device) -> torch.device:
    """Check that this process can use `device` now, and give it an index."""
    if device.type != "cuda":
        return device
    method = getattr(multiprocessing.current_process(), "_start_method", None) or multiprocessing.get_start_method(True)
    if torch.cuda._is_in_bad_fork() or (get_worker_info() is not None and method == "fork"):
        raise RuntimeError(f"{step}: {FORK_ADVICE}")
    if (device.index or 0) >= torch.cuda.device_count():
        raise RuntimeError(
            f"{step}: there is no {device}; torch {torch.__version__} sees {torch.cuda.device_count()} GPUs."
        )
    return device if device.index is not None else torch.device("cuda", torch.cuda.current_device())


def as_tensor(value: Any) -> Any:
    """A NumPy array or scalar of numbers as a tensor, and anything else as it is."""
    if not isinstance(value, np.ndarray | np.generic) or torch_dtype(value.dtype) is None:
        return value
    return torch.from_numpy(np.require(value, value.dtype.newbyteorder("="), ["C", "W", "E"]))


def map_movable(fn: Callable[[Any], Any], value: Any, arrays: bool = False) -> Any:
    """Apply `fn` to each tensor, and each object with a `.to()` of its own, in a tree that may also hold lists.

    With `arrays`, NumPy arrays become tensors first.
    """
    kind = type(value)
    if kind in _ATOMS:
        return value
    if arrays:
        value = as_tensor(value)
    if callable(getattr(type(value), "to", None)):
        return fn(value)
    if kind is list:
        return [map_movable(fn, item, arrays) for item in value]
    if tree.is_branch(kind):
        children = tree.children(value).values()
        mapped = [map_movable(fn, child, arrays) for child in children]
        if any(new is not old for new, old in zip(mapped, children, strict=True)):
            return tree.rebuild(value, mapped)
    return value


def move(value: Any, device: torch.device) -> Any:
    """A tensor, or an object with `.to()`, on `device`. On the way to a GPU it only queues the copy."""
    if isinstance(value, torch.Tensor):
        return value.to(device, non_blocking=device.type == "cuda" and not (value.is_cpu and value.is_pinned()))
    moved = value.to(device)
    return value if moved is None else moved
