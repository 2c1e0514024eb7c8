"""copy_to and resolve: whole trees to any device, and from any handle back to host tensors."""

import concurrent.futures
import sys
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from torch_poc.core import tree
from torch_poc.runtime import custom_devices, devices
from torch_poc.runtime.devices import DeviceLike

_HOST = torch.device("cpu")
_mirrors: Any = WeakIdKeyDictionary()
"""For a tensor on a device: its version when it was copied, and the copy."""


def copy_to(tree: Any, device: DeviceLike) -> Any:
    """`tree` with its tensors, arrays, and objects with a `.to()` on `device`. What is there already is not copied.

    Example:
        >>> tp.copy_to({"x": torch.ones(2), "name": "a"}, "meta")
        {'x': tensor(..., device='meta', size=(2,)), 'name': 'a'}
    """
    target = devices.usable("copy_to", devices.parse("copy_to", device))
    return devices.map_movable(lambda value: devices.move(value, target), tree, arrays=True)


def resolve(tree: Any, mirror: bool = False) -> Any:
    """`tree` with host tensors. Those on a device are copied; futures and remote references are waited for.

    Args:
        mirror: Keep each copy for as long as its tensor lives, and give that same copy, detached, from then on.
            For tensors that you will not change, on either side.

    Raises:
        TypeError: A tensor is spread over several devices.

    Example:
        >>> future = torch.futures.Future()
        >>> future.set_result(torch.ones(2))
        >>> tp.resolve({"x": future})
        {'x': tensor([1., 1.])}
    """
    return devices.map_movable(_mirrored if mirror else _on_host, _arrived(tree), arrays=True)


def _arrived(value: Any) -> Any:
    if isinstance(value, concurrent.futures.Future):
        return _arrived(value.result())
    if isinstance(value, torch._C.Future) or _is(value, "_functional_collectives", "AsyncCollectiveTensor"):
        return _arrived(value.wait())
    if _is(value, "rpc", "PyRRef"):
        return _arrived(value.to_here())
    if _is(value, "tensor", "DTensor"):
        raise TypeError(
            f"resolve: this DTensor is spread over {value.device_mesh.size()} devices, as {value.placements}. Call "
            "full_tensor() on every rank to gather it, or to_local() for this rank's part, and resolve that."
        )
    if type(value) is list:
        return [_arrived(item) for item in value]
    if tree.is_branch(type(value)) and not custom_devices.holds(value):
        return devices.map_children(_arrived, value)
    return value


def _is(value: Any, module: str, name: str) -> bool:
    """Without importing torch.distributed's modules, which are slow to load: if one is not, nothing is its kind."""
    return isinstance(value, getattr(sys.modules.get(f"torch.distributed.{module}"), name, ()))


def _on_host(value: Any) -> Any:
    return devices.move(value, _HOST)


def _mirrored(value: Any) -> Any:
    is_tensor = isinstance(value, torch.Tensor)
    on_device = custom_devices.holds(value) or (is_tensor and not value.is_cpu)
    if not on_device or not custom_devices.is_trackable(type(value)):
        return _on_host(value)
    version = value._version if is_tensor and not value.is_inference() else 0
    if (kept := _mirrors.get(value)) is None or kept[0] != version:
        with torch.no_grad():  # A copy with a gradient would keep its tensor alive.
            kept = _mirrors[value] = version, _on_host(value)
    return kept[1]
