"""Iterators: the handle that users hold, the pass that it runs, and the plan of that pass."""

from torch_poc.iterator.handle import Iterator

__all__ = ["Iterator"]
