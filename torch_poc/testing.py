"""Checks for pipelines, and for operators of one's own."""

import copy
import io
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from torch_poc.core import tree
from torch_poc.core.node import INFINITE
from torch_poc.dataset import Dataset


@dataclass(frozen=True)
class Raised:
    """Stands for an error in a list of outcomes."""

    kind: type[Exception]


def outcomes(iterator: Iterator[Any], limit: int | None = None) -> list[Any]:
    """The next `limit` elements, or all of them, with a `Raised` in the place of each error."""
    found: list[Any] = []
    while limit is None or len(found) < limit:
        try:
            found.append(next(iterator))
        except StopIteration:
            break
        except Exception as error:
            found.append(Raised(type(error)))
    return found


def same(a: Any, b: Any) -> bool:
    """Whether two elements agree in tree, types, dtypes, shapes, devices and values."""
    if type(a) is not type(b):
        return False
    if isinstance(a, torch.Tensor):
        alike = (a.dtype, a.shape, a.device) == (b.dtype, b.shape, b.device)
        return alike and bool(((a.cpu() == b.cpu()) | (a.cpu() != a.cpu()) & (b.cpu() != b.cpu())).all())
    if isinstance(a, np.ndarray):
        return a.dtype == b.dtype and np.array_equal(a, b, equal_nan=a.dtype.kind in "fc")
    if isinstance(a, list):
        return len(a) == len(b) and all(map(same, a, b))
    if tree.is_branch(type(a)) or (hasattr(a, "_tree_leaf") and hasattr(a, "__dataclass_fields__")):
        left, right = tree.children(a), tree.children(b)
        return left.keys() == right.keys() and all(same(left[key], right[key]) for key in left)
    return bool(a == b or (a != a and b != b))


def check_resume(dataset: Dataset[Any] | Callable[[], Dataset[Any]], limit: int = 1000) -> list[Any]:
    """Check that a pipeline resumes exactly at every position, the end included, and that its length is true.

    Each checkpoint goes through `torch.save` and into a new iterator, which is then saved and restored once more.

    Args:
        dataset: A dataset, or better a function that builds it anew, as a restarted program would.
        limit: How many positions to try at most. The time grows with its square.

    Returns:
        The unbroken stream, with a `Raised` in the place of each error.

    Example:
        >>> check_resume(lambda: tp.range(6).filter(lambda x: x % 2))
        [1, 3, 5]
    """
    build = dataset if callable(dataset) else lambda: copy.copy(dataset)

    def restored(state: Any) -> Any:
        torch.save(state, file := io.BytesIO())
        iterator = iter(build())
        iterator.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        return iterator

    original = build()
    stream: list[Any] = []
    with iter(original) as iterator:
        states = [(0, iterator.state_dict())]
        while len(stream) < limit and len(states) == len(stream) + 1:
            stream += outcomes(iterator, 1)
            states.append((len(stream), iterator.state_dict()))
    ended, length = len(stream) < limit, original.cardinality()
    if (length >= 0 and min(length, limit) != len(stream)) or (length == INFINITE and ended):
        raise AssertionError(f"cardinality() is {length}, but the stream has {len(stream)} elements.")
    for position, state in states:
        wanted = stream[position:]
        with restored(state) as first:
            head = outcomes(first, min(1, len(wanted)))
            with restored(first.state_dict()) as second:
                for name, resumed in (("once", first), ("twice", second)):
                    _compare(position, name, wanted, head + outcomes(resumed, len(wanted) - len(head) + ended))
    return stream


def _compare(position: int, how: str, wanted: Sequence[Any], found: Sequence[Any]) -> None:
    for i in range(max(len(wanted), len(found))):
        if not same(list(wanted[i : i + 1]), list(found[i : i + 1])):
            a, b = (repr(side[i]) if i < len(side) else "the end" for side in (wanted, found))
            raise AssertionError(
                f"resumed {how} from position {position}: element {position + i} should be {a}, but is {b}."
            )
