"""The threads that all image steps of a process share, and advice on memory."""

import ctypes
import functools
import mmap
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

_HUGE_PAGE = 2 << 20
_madvise = ctypes.PyDLL(None).madvise
_madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


@functools.cache
def _pool(pid: int, name: str, threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads, f"torch_poc-{name}")


def spread(fn: Callable[[Any], Any], tasks: Sequence[Any], name: str, threads: int) -> list[Any]:
    """`fn` of each task. Even if one raises, none is still running afterwards: they write to the caller's memory."""
    if threads == 1 or len(tasks) < 2:
        return [fn(task) for task in tasks]
    pool = _pool(os.getpid(), name, threads)
    futures = [pool.submit(fn, task) for task in tasks]
    wait(futures)
    return [future.result() for future in futures]


def use_huge_pages(address: int, size: int) -> None:
    """Faulting in a new batch of floats in small pages takes a quarter as long as decoding it."""
    if size >= 2 * _HUGE_PAGE:
        _madvise(address - address % mmap.PAGESIZE, size, mmap.MADV_HUGEPAGE)
