"""Elements as trees: tuples, mappings and dataclasses are branches, and anything else, a list too, is a leaf."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from itertools import repeat
from typing import Any


def _is_branch(kind: Any) -> bool:
    if getattr(kind, "_tree_leaf", False):
        return False
    return issubclass(kind, tuple | Mapping) or dataclasses.is_dataclass(kind)


is_branch: Callable[[type], bool] = functools.lru_cache(maxsize=512)(_is_branch)


def children(branch: Any) -> Mapping[Any, Any]:
    """A branch's children, by index, key or field name."""
    if isinstance(branch, tuple):
        return dict(enumerate(branch))
    if isinstance(branch, Mapping):
        return branch
    return {field.name: getattr(branch, field.name) for field in dataclasses.fields(branch)}


def rebuild(branch: Any, values: Sequence[Any]) -> Any:
    """A branch like this one, with other children."""
    kind = type(branch)
    if kind is dict:
        return dict(zip(branch, values, strict=True))
    if isinstance(branch, tuple):
        return kind(*values) if hasattr(branch, "_fields") else tuple(values)
    pairs = dict(zip(children(branch), values, strict=True))
    if isinstance(branch, Mapping) and not isinstance(branch, MutableMapping):
        return pairs
    clone = copy.copy(branch)
    for key, value in pairs.items():
        if isinstance(clone, MutableMapping):
            clone[key] = value
        else:
            object.__setattr__(clone, key, value)  # Works on frozen classes, and runs no __post_init__.
    return clone


def map_leaves(fn: Callable[[Any], Any], tree: Any) -> Any:
    if not is_branch(type(tree)):
        return fn(tree)
    return rebuild(tree, [map_leaves(fn, child) for child in children(tree).values()])


def leaves(tree: Any) -> list[Any]:
    if not is_branch(type(tree)):
        return [tree]
    return [leaf for child in children(tree).values() for leaf in leaves(child)]


def unflatten(like: Any, values: Sequence[Any]) -> Any:
    """A tree shaped as `like`, with these leaves."""
    remaining = iter(values)
    return map_leaves(lambda _: next(remaining), like)


def named_leaves(tree: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    if is_branch(type(tree)):
        for key, child in children(tree).items():
            yield from named_leaves(child, (*path, key))
    else:
        yield path, tree


def field_name(path: tuple[Any, ...]) -> str:
    """How errors speak of the leaf at `path`."""
    return f'field "{".".join(map(str, path))}"' if path else "the element"


def nbytes(tree: Any) -> int:
    """Roughly the memory that an element holds, at a cost that does not grow with a list's length."""
    size = getattr(tree, "nbytes", None) if getattr(tree, "is_sparse", False) is False else None
    if isinstance(size, int):
        return size
    if isinstance(tree, str | bytes | bytearray):
        return len(tree)
    if isinstance(tree, list):
        return len(tree) * (8 + nbytes(tree[0])) if tree else 8
    if is_branch(type(tree)):
        return sum(map(nbytes, children(tree).values()))
    pixels = getattr(tree, "size", None)
    if isinstance(pixels, tuple) and len(pixels) == 2:  # A Pillow image.
        return int(4 * pixels[0] * pixels[1])
    return 32


def assemble(like: Any, columns: Sequence[list[Any]]) -> list[Any]:
    """One tree shaped as `like` for each row of `columns`, which has a list for each leaf."""
    return _assemble(like, iter(columns), len(columns[0]))


def _assemble(like: Any, columns: Iterator[list[Any]], count: int) -> list[Any]:
    # No closure: one that calls itself is a cycle, and would keep the elements until the garbage collector runs.
    if not is_branch(type(like)):
        return next(columns)
    parts = [_assemble(child, columns, count) for child in children(like).values()]
    if type(like) is dict:  # Filling copies a column at a time is faster than building each dict.
        dicts = list(map(dict.copy, repeat(like, count)))
        for key, part in zip(like, parts, strict=True):
            for row, value in zip(dicts, part, strict=True):
                row[key] = value
        return dicts
    rows = zip(*parts, strict=True) if parts else [()] * count
    return list(rows) if type(like) is tuple else [rebuild(like, row) for row in rows]
