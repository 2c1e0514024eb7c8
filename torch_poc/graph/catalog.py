"""What a graph may name without being trusted: the package's own classes and readers, and a few plain types."""

import contextlib
import dataclasses
import functools
import importlib
import pkgutil
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from torch_poc.core.node import Node

PACKAGE = __name__.partition(".")[0]
_PLACES = ("core", "ops", "formats", "images", "storage")

DTYPES = {str(value): value for value in vars(torch).values() if isinstance(value, torch.dtype)}
_LEAVES: list[type] = [str, bytes, bytearray, list, dict, tuple, object, type(None), *np.sctypeDict.values()]
LEAF_TYPES = {f"{kind.__module__}.{kind.__name__}": kind for kind in _LEAVES}
"""What a `Spec` may have as its dtype besides a tensor's."""


class GraphError(ValueError):
    """A pipeline cannot be written as a graph, or bytes cannot be loaded as one."""


def name_of(kind: type) -> str | None:
    """The name in graphs of one of the package's nodes or value classes; None for any other class."""
    package, _, module = kind.__module__.partition(".")
    if package != PACKAGE or module.partition(".")[0] not in _PLACES:
        return None
    frozen = dataclasses.is_dataclass(kind) and kind.__dataclass_params__.frozen  # type: ignore[attr-defined]
    return f"{module}.{kind.__qualname__}" if frozen or hasattr(kind, "_fields") else None


def class_named(name: str) -> type:
    if (kind := _loaded(name)) is None:
        _import_own_modules()
        if (kind := _loaded(name)) is None:
            raise GraphError(
                f"{name!r} is none of torch_poc's steps or values. It may need a newer torch_poc, or an extra"
            )
    return kind


def _loaded(name: str) -> type | None:
    module, _, attribute = name.rpartition(".")
    kind = getattr(sys.modules.get(f"{PACKAGE}.{module}"), "__dict__", {}).get(attribute)
    return kind if isinstance(kind, type) and name_of(kind) == name else None


@functools.cache
def _import_own_modules() -> None:
    """All that are imported lazily, so that a graph has no say in which."""
    for place in _PLACES:
        folders = [f"{folder}/{place}" for folder in sys.modules[PACKAGE].__path__]
        for module in pkgutil.walk_packages(folders, f"{PACKAGE}.{place}."):
            with contextlib.suppress(ImportError):  # Its extra is not installed.
                importlib.import_module(module.name)


def readers() -> dict[str, Callable[..., Any]]:
    """`tp.read_lines` and its kind, which `interleave` is often given as they are."""
    return {name: fn for name, fn in vars(sys.modules[PACKAGE]).items() if name.startswith("read_") and callable(fn)}


def arguments(kind: Any) -> list[str]:
    """The fields of a node or value class that a graph holds: those that its constructor takes, but no secret."""
    if not dataclasses.is_dataclass(kind):
        return list(kind._fields)
    return [field.name for field in dataclasses.fields(kind) if field.init and not field.metadata.get("secret")]


def is_step(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, Node)
