"""Users' values as JSON data and back, with their types, so that a checkpoint holds them without a pickle."""

import base64
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from torch_poc.core import tree

_ATOMS = frozenset({type(None), bool, int, float, str})
_COLLECTIONS: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}


def bytes_of(tensor: torch.Tensor) -> bytes:
    """The values of a dense tensor of any dtype, in row-major order."""
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu").copy_(tensor.detach().reshape(-1))
    return flat.view(torch.uint8).numpy().tobytes()


def tensor_of(data: bytes, dtype: torch.dtype, shape: Sequence[int]) -> torch.Tensor:
    flat = torch.frombuffer(bytearray(data), dtype=dtype).clone() if data else torch.empty(0, dtype=dtype, device="cpu")
    return flat.reshape(tuple(shape))


def encode(value: Any) -> Any:
    """A snapshot of `value` as atoms and tagged lists."""
    kind = type(value)
    if kind in _ATOMS:
        return value
    if kind in _COLLECTIONS.values():
        return kind.__name__, list(value) if set(map(type, value)) <= _ATOMS else [encode(item) for item in value]
    if kind is bytes:
        return "bytes", base64.b64encode(value).decode()
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcSU":
        array = np.asarray(value)  # An empty string's own dtype has no size.
        return "array", array.dtype.str, array.shape if kind is np.ndarray else None, encode(array.tobytes())
    if kind is torch.Tensor and value.layout is torch.strided:
        dtype = str(value.dtype).removeprefix("torch.")
        return "tensor", dtype, tuple(value.shape), str(value.device), encode(bytes_of(value))
    if tree.is_branch(kind):
        return "branch", kind.__name__, [(encode(key), encode(child)) for key, child in tree.children(value).items()]
    raise TypeError(
        f"a checkpoint cannot hold a value of type {kind.__name__}. Use numbers, strings, bytes, arrays and tensors, "
        "and lists, sets, tuples, dicts and dataclasses of them."
    )


def decode(data: Any, like: Any = None) -> Any:
    """The value again. No class is imported: a dataclass or the like is copied from its place in `like`."""
    if type(data) in _ATOMS:
        return data
    tag, *parts = data
    if tag in _COLLECTIONS:
        likes = like if isinstance(like, tuple | list) and like else [None]
        return _COLLECTIONS[tag](decode(item, likes[min(i, len(likes) - 1)]) for i, item in enumerate(parts[0]))
    if tag == "bytes":
        return base64.b64decode(parts[0])
    if tag == "array":
        dtype, shape, raw = parts
        array = np.frombuffer(decode(raw), dtype)
        return array[0] if shape is None else array.reshape(shape).copy()
    if tag == "tensor":
        dtype, shape, device, raw = parts
        return tensor_of(decode(raw), vars(torch)[dtype], shape).to(device)
    return _decode_branch(parts[0], parts[1], like)


def _decode_branch(kind: str, pairs: Any, like: Any) -> Any:
    likes = tree.children(like) if tree.is_branch(type(like)) else {}
    children = {(key := decode(name)): decode(child, likes.get(key)) for name, child in pairs}
    if kind == "dict":
        return children
    if type(like).__name__ != kind:
        raise TypeError(f"a {kind} can be restored only where the initial value has one too.")
    if not isinstance(like, dict):
        return tree.rebuild(like, list(children.values()))
    clone = like.copy()  # A Counter or defaultdict, whose keys may have changed.
    clone.clear()
    for key, child in children.items():
        clone[key] = child
    return clone
