"""What is known about elements before any is read."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from torch_poc.core import tree

_NUMBERS: dict[Any, Any] = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}


@functools.cache
def torch_dtype(dtype: np.dtype[Any]) -> torch.dtype | None:
    """The tensor dtype for an array's, or None where there is none, as for strings."""
    found = getattr(torch, dtype.name, None) if dtype.kind in "biufc" else None
    return found if isinstance(found, torch.dtype) else None


@dataclass(frozen=True, init=False)
class Spec:
    """The shape and dtype of one leaf of an element.

    `None` stands for unknown: as a dimension, as the whole shape, or as the dtype. A leaf that is no number,
    array or tensor has its Python type as its dtype.

    Example:
        >>> Spec((None, 3), torch.float32).accepts(Spec.of(torch.zeros(5, 3)))
        True
    """

    shape: tuple[int | None, ...] | None
    dtype: torch.dtype | type | None
    _tree_leaf = True

    def __init__(self, shape: Sequence[int | None] | None = None, dtype: Any = None) -> None:
        if shape is not None:
            shape = tuple(None if size is None or size == -1 else int(size) for size in shape)
        if isinstance(dtype, str | np.dtype) or (isinstance(dtype, type) and issubclass(dtype, np.generic)):
            dtype = torch_dtype(np.dtype(dtype)) or np.dtype(dtype).type
        if not isinstance(dtype, torch.dtype | type | None):
            raise TypeError(f"Spec: dtype must be a torch or NumPy dtype, a type or None, not {dtype!r}.")
        object.__setattr__(self, "shape", shape)
        object.__setattr__(self, "dtype", _NUMBERS.get(dtype, dtype))

    @classmethod
    def of(cls, leaf: Any) -> "Spec":
        if isinstance(leaf, torch.Tensor | np.ndarray | np.generic):
            return cls(leaf.shape, leaf.dtype)
        if isinstance(leaf, list):
            inner = functools.reduce(Spec.merge, map(cls.of, leaf)) if leaf else cls(())
            return inner.stacked(len(leaf))
        return cls((), type(leaf))

    def merge(self, other: "Spec") -> "Spec":
        """The most exact spec that covers both."""
        shape = None
        if self.shape is not None and other.shape is not None and len(self.shape) == len(other.shape):
            shape = [a if a == b else None for a, b in zip(self.shape, other.shape, strict=True)]
        return Spec(shape, self.dtype if self.dtype == other.dtype else None)

    def accepts(self, other: "Spec") -> bool:
        """Whether the two agree wherever both are known."""
        if None not in (self.dtype, other.dtype) and self.dtype != other.dtype:
            return False
        if self.shape is None or other.shape is None:
            return True
        return len(self.shape) == len(other.shape) and all(
            None in (a, b) or a == b for a, b in zip(self.shape, other.shape, strict=True)
        )

    def stacked(self, count: int | None) -> "Spec":
        return Spec(None if self.shape is None else (count, *self.shape), self.dtype)

    def __repr__(self) -> str:
        return f"Spec({self.shape}, {getattr(self.dtype, '__name__', self.dtype)})"


def spec_of(element: Any) -> Any:
    return tree.map_leaves(Spec.of, element)


def declared(step: str, spec: Any) -> Any:
    """Check a spec that a user wrote. A list of specs is read as a tuple."""
    spec = tuple(spec) if isinstance(spec, list) else spec
    if spec is not None and not all(isinstance(leaf, Spec) for leaf in tree.leaves(spec)):
        raise TypeError(f"{step}: a spec is a tp.Spec, or a tuple, dict or dataclass of them, not {spec!r}.")
    return spec


def merged(step: str, specs: Sequence[Any]) -> Any:
    """The spec of a stream with elements of all these specs. It raises if they differ in more than shapes."""
    known = [spec for spec in specs if spec is not None]
    for spec in known[1:]:
        check(f"{step}: the datasets differ", tree.map_leaves(lambda leaf: Spec(None, leaf.dtype), known[0]), spec)
    named = [dict(tree.named_leaves(spec)) for spec in known]
    if len(known) < len(specs) or any(leaves.keys() != named[0].keys() for leaves in named):
        return None
    return tree.unflatten(known[0], [functools.reduce(Spec.merge, [n[path] for n in named]) for path in named[0]])


def check(step: str, expected: Any, actual: Any) -> None:
    """Raise unless two trees of specs agree in components, dtypes and shapes. `None` agrees with anything."""
    if expected is None or actual is None:
        return
    wanted, found = dict(tree.named_leaves(expected)), dict(tree.named_leaves(actual))
    if len(wanted) != len(found):
        raise ValueError(f"{step}: expected {len(wanted)} components, but the element has {len(found)}.")
    if len(wanted) == 1 and {*wanted, *found} <= {(), (0,)}:  # One component, with or without its tuple.
        found = dict(zip(wanted, found.values(), strict=True))
    for path, spec in wanted.items():
        name = tree.field_name(path)
        if path not in found:
            raise ValueError(f"{step}: expected {name}, but found {', '.join(map(tree.field_name, found))}.")
        if not Spec(None, spec.dtype).accepts(found[path]):
            raise TypeError(f"{step}: {name} should have dtype {spec.dtype}, but has {found[path].dtype}.")
        if not spec.accepts(found[path]):
            raise ValueError(f"{step}: {name} should have shape {spec.shape}, but has {found[path].shape}.")
