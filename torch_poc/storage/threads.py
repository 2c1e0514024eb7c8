"""Threads that fetch and decompress beside the reader."""

import functools
import os
import threading
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeVar

T = TypeVar("T")

MOST_THREADS = 64

_exits: set[int] = set()
# `atexit` runs only after the pools' threads have been joined. These hooks run before that.
threading._register_atexit(lambda: _exits.add(os.getpid()))  # type: ignore[attr-defined]


def exiting() -> bool:
    """Whether the main thread has ended, and this is one of the pools' threads that it waits for."""
    return os.getpid() in _exits and threading.current_thread().name.startswith("torch_poc-")


@functools.cache
def _pool(job: str, width: int, pid: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(width, f"torch_poc-{job}")


def pool(job: str, width: int = MOST_THREADS) -> ThreadPoolExecutor:
    """This process's threads for one kind of job. Jobs that wait for others must be of another kind."""
    return _pool(job, width, os.getpid())


def one_ahead(job: str, width: int, items: Generator[T, None, None]) -> Generator[T, None, None]:
    """The same items and errors, each made on a thread while the one before it is in use."""
    pid, threads = os.getpid(), pool(job, width)
    future = threads.submit(next, items, None)
    try:
        while (item := future.result()) is not None:
            future = threads.submit(next, items, None)
            yield item
    finally:
        if pid == os.getpid():  # In a forked child no thread would ever finish it.
            if not future.cancel():
                wait([future])
            items.close()
