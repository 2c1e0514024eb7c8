"""The names of functions, by which graphs and fingerprints know them."""

import functools
import io
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, overload

import cloudpickle

from torch_poc.core.errors import function

F = TypeVar("F", bound=Callable[..., Any])


class Registered(NamedTuple):
    name: str
    fn: Callable[..., Any]
    stateful: bool


by_name: dict[str, Registered] = {}
stateful_names: set[str] = set()
_by_identity: dict[object, Registered] = {}


@overload
def register_function(name: str, fn: F, *, stateful: bool = False) -> F: ...
@overload
def register_function(name: str, fn: None = None, *, stateful: bool = False) -> Callable[[F], F]: ...
def register_function(name: str, fn: Any = None, *, stateful: bool = False) -> Any:
    """Let `fn`, and `functools.partial`s of it, travel in graphs by `name`. Without `fn` this is a decorator.

    Register it before building pipelines, in every process that saves or loads them: the name is part of a
    checkpoint's fingerprint. Any graph that this process loads may have it called, with arguments of its own.

    Args:
        stateful: Whether its results depend on more than its arguments, which makes graphs and checkpoints inexact.

    Example:
        >>> @tp.register_function("example.square")
        ... def square(x):
        ...     return x * x
        >>> list(tp.from_graph(tp.to_graph(tp.range(4).map(square))))
        [0, 1, 4, 9]
    """
    if not isinstance(name, str) or not name:
        raise TypeError(f'register_function: the name comes first, as in register_function("name", fn), not {name!r}.')
    if fn is None:
        return functools.partial(register_function, name, stateful=stateful)
    entry = Registered(name, function("register_function", "fn", fn), bool(stateful))
    if name in by_name and not may_replace(by_name[name].fn, fn):
        raise ValueError(f"register_function: {name!r} already names {by_name[name].fn!r}. Choose another name.")
    by_name[name] = _by_identity[_identity(fn)] = entry
    (stateful_names.add if stateful else stateful_names.discard)(name)
    return fn


def may_replace(old: Any, new: Any) -> bool:
    """Whether `new` is `old`, or its `def` run anew, as when a notebook cell is."""
    if _identity(old) == _identity(new):
        return True
    if not (hasattr(old, "__code__") and hasattr(new, "__code__")) or old.__code__ is new.__code__:
        return False
    return (old.__module__, old.__qualname__) == (new.__module__, new.__qualname__) and new.__name__ != "<lambda>"


def _identity(fn: Any) -> object:
    """Not the callable itself, which need not be hashable. A bound method is a new object at each look-up."""
    return (id(fn.__self__), id(fn.__func__)) if hasattr(type(fn), "__func__") else id(fn)


def registered(fn: Any) -> Registered | None:
    return _by_identity.get(_identity(fn))


def behind(fn: Any) -> Registered | None:
    """The registration of `fn`, or of the function that it is a partial of."""
    return registered(fn) or (behind(fn.func) if isinstance(fn, functools.partial) else None)


def is_stateful(fn: Any) -> bool:
    return (entry := behind(fn)) is not None and entry.stateful


def dumps(value: Any) -> bytes:
    """A pickle that holds lambdas too, and from which registered functions come back registered."""
    _Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if entry := registered(value):
            return _adopt, (entry.name, cloudpickle.dumps(value), entry.stateful)
        return super().reducer_override(value)


def _adopt(name: str, pickled: bytes, stateful: bool) -> Any:
    return (
        by_name[name].fn if name in by_name else register_function(name, cloudpickle.loads(pickled), stateful=stateful)
    )
