"""Saves and restores samplers and datasets that have a `state_dict`, or whose iterators have, as torchdata does."""

from collections.abc import Iterable, Iterator
from typing import Any


def is_stateful(value: Any) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


class Tap:
    """Stands for an iterable, to see the iterator that is made of it and whether that has ended."""

    def __init__(self, source: Any, saved: dict[str, Any] | None = None) -> None:
        self.source = source
        self.iterator: Any = None
        self.ended = self.begun = False
        self._saved = saved
        """Stands for the state until the first `next`: before that a generator has not looked at a loaded one."""

    @property
    def stateful(self) -> bool:
        return is_stateful(self.source) or is_stateful(self.iterator)

    def state(self) -> dict[str, Any] | None:
        """None if only a replay can bring the iterator back."""
        if not self.stateful and self._saved is None:
            return None
        if self._saved is not None and not self.begun:
            return self._saved
        own = is_stateful(self.iterator) and self.iterator is not self.source
        return {
            "source": self.source.state_dict() if is_stateful(self.source) else None,
            "iterator": self.iterator.state_dict() if own else None,
            "ended": self.ended,
            "fresh": not (self.begun or own),  # Then the source's state may still be the last epoch's end.
        }

    def __iter__(self) -> Iterator[Any]:
        saved = self._saved
        self.iterator = iter(self.source) if saved is None else _restored(self.source, saved)
        if saved is not None and (saved["ended"] or saved["fresh"]):
            # Some sources rewind themselves when they end. Others wait to go on from a loaded end, and would
            # give an empty next epoch. Only asking tells which.
            if any(True for _ in self.iterator):
                _load(self.source, saved["source"])
            else:
                _forget_loaded(self.source)
            if saved["ended"]:
                return iter(())
            self.iterator = iter(self.source)
        return _Watched(self) if self.stateful else self.iterator


class _Watched:
    def __init__(self, tap: Tap) -> None:
        self.tap = tap

    def __iter__(self) -> "_Watched":
        return self

    def __next__(self) -> Any:
        try:
            return next(self.tap.iterator)
        except StopIteration:
            self.tap.ended = True
            raise
        finally:
            if not self.tap.begun:
                self.tap.begun = True
                _forget_loaded(self.tap.source)


def _forget_loaded(source: Any) -> None:
    """A Hugging Face stream goes back to a loaded state in every later epoch, unless `set_epoch` is called."""
    if getattr(source, "_starting_state_dict", None):
        source.load_state_dict(None)


def _load(value: Any, state: Any) -> None:
    if state is not None:
        value.load_state_dict(state)


def _restored(source: Iterable[Any], saved: dict[str, Any]) -> Iterator[Any]:
    _load(source, saved["source"])
    iterator = iter(source)
    _load(iterator, saved["iterator"])
    return iterator
