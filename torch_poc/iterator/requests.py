"""Runs an iterator's asynchronous requests on one thread, in the order in which they were made."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import torch

T = TypeVar("T")


class NextElement(Future[T]):
    """A future that can also be awaited. At the end `result()` raises StopIteration, and `await` StopAsyncIteration.

    It stores the latter, since an asyncio future that is handed a StopIteration never finishes.
    """

    def result(self, timeout: float | None = None) -> T:
        try:
            return super().result(timeout)
        except StopAsyncIteration:
            raise StopIteration from None

    def __await__(self) -> Generator[Any, None, T]:
        return asyncio.wrap_future(self).__await__()


class Requests:
    def __init__(self) -> None:
        self.pending: deque[NextElement[Any]] = deque()
        """The requests that are waiting or running."""
        self._lock = threading.Lock()
        self._executor: ThreadPoolExecutor | None = None
        self._here = threading.local()

    def submit(self, call: Callable[[], T]) -> NextElement[T]:
        future: NextElement[T] = NextElement()
        stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None
        with self._lock:
            self._executor = self._executor or ThreadPoolExecutor(1, "torch_poc-next")
            self.pending.append(future)
            self._executor.submit(self._serve, future, call, stream, torch.is_grad_enabled())
        return future

    def _serve(self, future: NextElement[T], call: Callable[[], T], stream: Any, grad: bool) -> None:
        self._here.serving = True
        try:
            if future.set_running_or_notify_cancel():
                torch.set_grad_enabled(grad)
                if stream is not None:
                    torch.cuda.set_stream(stream)
                future.set_result(call())
        except StopIteration:
            future.set_exception(StopAsyncIteration())
        except BaseException as error:
            future.set_exception(error)
        finally:
            self.pending.remove(future)
            del future, call  # An error's traceback holds this frame, and the future holds the error.

    def wait(self) -> None:
        """Until the requests made so far are served. A request's own callback cannot wait for those behind it."""
        if self.pending and not hasattr(self._here, "serving"):
            with self._lock:
                served = self._executor and self._executor.submit(bool)
            if served:
                served.result()

    def close(self) -> None:
        """Cancel what has not begun, and end the thread."""
        with self._lock:
            executor, self._executor, pending = self._executor, None, self.pending.copy()
        for future in pending:
            future.cancel()
        if executor is not None:
            executor.shutdown(wait=not hasattr(self._here, "serving"))
