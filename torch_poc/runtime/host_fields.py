"""Hides the fields that `keep_on_host` names from a transfer, and puts them back on its arrival."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_poc.core import tree
from torch_poc.core.errors import Failure
from torch_poc.runtime import devices

_HOST = torch.device("cpu")


class _Hidden:
    def __init__(self, value: Any) -> None:
        self.value = value


def check(names: Sequence[str], spec: Any) -> None:
    _replace(names, spec, lambda value: value)


def hide(names: Sequence[str], element: Any) -> Any:
    if isinstance(element, Failure):
        return element
    try:
        return _replace(names, element, lambda value: _Hidden(devices.map_movable(_own_copy, value, arrays=True)))
    except ValueError as error:
        return Failure(error, damage=False)


def reveal(value: Any) -> Any:
    if type(value) is _Hidden:
        return value.value
    if type(value) is list:
        return [reveal(item) for item in value]
    return devices.map_children(reveal, value) if tree.is_branch(type(value)) else value


def _own_copy(value: Any) -> Any:
    """The batch may have been written into staging memory, which is used again once it has crossed."""
    moved = devices.move(value, _HOST)
    return moved.clone() if moved is value and isinstance(value, torch.Tensor) else moved


def _replace(names: Sequence[str], element: Any, change: Callable[[Any], Any]) -> Any:
    """Change each field whose dotted path ends in one of `names`. An index alone counts only at the top."""
    missing, paths = set(names), {}

    def visit(value: Any, path: str) -> Any:
        if found := {name for name in names if path == name or (path.endswith(f".{name}") and not name.isdigit())}:
            missing.difference_update(found, [name for name in names if name.startswith(f"{path}.")])
            return change(value)
        paths[path] = True
        if type(value) is list:
            return [visit(item, path) for item in value] if value and tree.is_branch(type(value[0])) else value
        if not tree.is_branch(type(value)):
            return value
        children = tree.children(value)
        keys = iter(getattr(value, "_fields", None) or children)
        return devices.map_children(lambda child: visit(child, f"{path}.{next(keys)}".removeprefix(".")), value)

    result = visit(element, "")
    if missing:
        raise ValueError(
            f"to: keep_on_host names {sorted(missing)}, but the element's fields are {[*filter(None, paths)]}."
        )
    return result
