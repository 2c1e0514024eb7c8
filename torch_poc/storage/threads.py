"""Threads that fetch and decompress beside the reader."""

import functools
import os
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeVar

T = TypeVar("T")

MOST_THREADS = 64


@functools.cache
def _pool(job: str, pid: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(MOST_THREADS, f"torch_poc-{job}")


def pool(job: str) -> ThreadPoolExecutor:
    """This process's threads for one kind of job. Jobs that wait for others must be of another kind."""
    return _pool(job, os.getpid())


def one_ahead(job: str, items: Generator[T, None, None]) -> Generator[T, None, None]:
    """The same items and errors, each made on a thread while the one before it is in use."""
    pid, threads = os.getpid(), pool(job)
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
