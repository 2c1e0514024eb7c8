"""Devices that torch does not know, and which values lie on them."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.weak import WeakIdKeyDictionary

from torch_poc.core.errors import function
from torch_poc.core.functions import may_replace


@dataclass(frozen=True, repr=False)
class CustomDevice:
    """Stands where a `torch.device` would. It holds only a name, so it pickles whatever its functions are."""

    type: str
    index = None
    _tree_leaf = True

    def __repr__(self) -> str:
        return self.type


@dataclass(frozen=True, eq=False)
class OnDevice:
    """What `to_device` returned, where that is a built-in value such as bytes, which cannot be told from others."""

    device: CustomDevice
    value: Any
    _tree_leaf = True


by_name: dict[str, CustomDevice] = {}
_functions: dict[CustomDevice, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {}
_by_value: Any = WeakIdKeyDictionary()
_by_class: dict[type, set[CustomDevice]] = {}
"""The classes that `to_device` has returned, other than those that host values have too."""


def register_device(name: str, to_device: Callable[[Any], Any], from_device: Callable[[Any], Any]) -> None:
    """Add a device that `copy_to`, `resolve`, `.to()` and the loader accept, in this process and its forks.

    Args:
        to_device: Takes a host tensor, which it must not change, and returns the device's own kind of value.
        from_device: Takes such a value, and returns a host tensor.

    Example:
        >>> tp.register_device("halved", torch.Tensor.half, torch.Tensor.float)
        >>> there = tp.copy_to(torch.ones(2), "halved")
        >>> there.dtype, tp.copy_to(there, "cpu").dtype
        (torch.float16, torch.float32)
    """
    if not (isinstance(name, str) and name):
        raise TypeError(f"register_device: name must be a string that is not empty, not {name!r}.")
    if _is_torchs(name):
        raise ValueError(f"register_device: {name!r} is one of torch's own devices. Choose another name.")
    pair = function("register_device", "to_device", to_device), function("register_device", "from_device", from_device)
    device = CustomDevice(name)
    if device in _functions and not all(map(may_replace, _functions[device], pair)):
        raise ValueError(f"register_device: {name!r} is already registered, with other functions.")
    _functions[device], by_name[name] = pair, device


def _is_torchs(name: str) -> bool:
    try:
        return name.lower().partition(":")[0] == "gpu" or bool(torch.device(name.lower()).type)
    except RuntimeError:
        return False


def holds(value: Any) -> bool:
    """Whether `value` lies on a custom device."""
    return type(value) is OnDevice or type(value) in _by_class or (is_trackable(type(value)) and value in _by_value)


def device_of(value: Any) -> CustomDevice:
    if type(value) is OnDevice:
        return value.device
    if is_trackable(type(value)) and value in _by_value:
        return _by_value[value]  # type: ignore[no-any-return]
    if len(devices := _by_class[type(value)]) > 1:
        raise ValueError(
            f"cannot tell which of the devices {sorted(map(str, devices))} this {type(value).__name__} lies on. "
            "Have each device's to_device return a class of its own."
        )
    return next(iter(devices))


def upload(value: Any, device: CustomDevice) -> Any:
    result = _functions_of(device)[0](value)
    if result is value and isinstance(value, torch.Tensor):  # The caller's own tensor stays a host tensor.
        result = value.view_as(value)
    kind = type(result)
    if kind.__module__ == "builtins" or isinstance(result, np.generic):
        return OnDevice(device, result)
    if kind not in (torch.Tensor, np.ndarray) and kind is not type(value):
        _by_class.setdefault(kind, set()).add(device)
    if is_trackable(kind):
        _by_value[result] = device
    return result


def download(value: Any) -> Any:
    result = _functions_of(device_of(value))[1](value.value if type(value) is OnDevice else value)
    return result.view_as(result) if result is value and isinstance(value, torch.Tensor) else result


def _functions_of(device: CustomDevice) -> tuple[Callable[[Any], Any], Callable[[Any], Any]]:
    if device not in _functions:
        raise ValueError(f"the device {device} is not registered in this process. Call tp.register_device here too.")
    return _functions[device]


is_trackable: Callable[[type], bool] = functools.lru_cache(maxsize=512)(lambda kind: kind.__weakrefoffset__ != 0)
