"""Memory that processes share. It has no name, so the size of /dev/shm does not matter and a kill leaves nothing."""

import ctypes
import errno
import mmap
import os
import resource
import weakref
from collections.abc import Callable
from multiprocessing import reduction
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Python's own mmap keeps a descriptor for each mapping, and unmaps in a forked child what its parent may have
# page-locked, where the address may by then belong to something else.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.mremap.restype = ctypes.c_void_p
_libc.mremap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_libc.fallocate.argtypes = [ctypes.c_int, ctypes.c_int, ctypes.c_long, ctypes.c_long]
_MAP_FAILED = ctypes.c_void_p(-1).value
_MADV_POPULATE_READ = 22
_MOVE_TO_FIXED = 0x03
_PUNCH_HOLE = 0x03


def on_release(owner: object, action: Callable[..., Any], *arguments: Any, at_exit: bool = False) -> Any:
    """Call `action` once `owner` is collected, but never in a forked child. Returns the `weakref.finalize`."""
    finalizer = weakref.finalize(owner, _in_process, os.getpid(), action, arguments)
    finalizer.atexit = at_exit
    return finalizer


def _in_process(pid: int, action: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    if os.getpid() == pid:
        action(*arguments)


class SharedFile:
    """A sparse file in memory. It reaches a child by fork, or among the arguments of a spawned process."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        on_release(self, os.close, fd)

    @classmethod
    def create(cls, size: int) -> "SharedFile":
        file = cls(_libc.memfd_create(b"torch_poc", 1))
        if file.fd < 0:
            raise OSError(ctypes.get_errno(), f"cannot create shared memory: {os.strerror(ctypes.get_errno())}")
        limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
        if limit != resource.RLIM_INFINITY and limit < size:
            raise OSError(
                errno.EFBIG,
                f"shared memory is a sparse file of {size:,} bytes, of which only the batches take memory, but files "
                f"are limited to {limit:,} here. Run `ulimit -f unlimited` first.",
            )
        os.ftruncate(file.fd, size)
        return file

    def discard(self, offset: int, size: int) -> None:
        """Give this range's memory back to the system."""
        _libc.fallocate(self.fd, _PUNCH_HOLE, offset, size)

    def __reduce__(self) -> tuple[Any, ...]:
        return _adopt, (reduction.DupFd(self.fd),)


def _adopt(duplicate: Any) -> SharedFile:
    return SharedFile(duplicate.detach())


class Mapping:
    """A range of a shared file in this process's address space, for as long as any view of it lives."""

    def __init__(self, file: SharedFile, offset: int, size: int, private: bool = False) -> None:
        sharing = mmap.MAP_PRIVATE if private else mmap.MAP_SHARED
        self.address = _map(size, sharing, file.fd, offset)
        self.private = private
        address = self.address
        self.size = size
        self.unlock: list[Callable[[], Any]] = []
        """What to do before unmapping. Not empty once the memory is page-locked, or about to be."""
        self._touched = 0
        self.__array_interface__ = {"data": (address, False), "shape": (size,), "typestr": "|u1", "version": 3}
        on_release(self, _unmap, address, size, self.unlock)

    def view(self) -> NDArray[np.uint8]:
        """A new array over the bytes, which keeps the mapping alive."""
        return np.asarray(self)

    def touch(self, size: int) -> int:
        """Map the first `size` bytes in one call, far cheaper than a fault a page. Returns how many are mapped."""
        if size > self._touched:
            start = self._touched - self._touched % mmap.PAGESIZE
            _libc.madvise(self.address + start, size - start, _MADV_POPULATE_READ)
            self._touched = size
        return self._touched

    def detach(self) -> None:
        """Turn these addresses into ordinary private memory with the same contents."""
        copy = _map(self.size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | mmap.MAP_POPULATE, -1, 0)
        ctypes.memmove(copy, self.address, self._touched)
        self.private = _libc.mremap(copy, self.size, self.size, _MOVE_TO_FIXED, self.address) != _MAP_FAILED


def _map(size: int, flags: int, fd: int, offset: int) -> int:
    address: int = _libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, fd, offset)
    if address == _MAP_FAILED:
        raise MemoryError(
            f"cannot map {size:,} bytes of shared memory ({os.strerror(ctypes.get_errno())}). Use smaller "
            "batches, fewer workers or a lower prefetch_factor, or raise the process's memory limit."
        )
    return address


def _unmap(address: int, size: int, unlock: list[Callable[[], Any]]) -> None:
    for action in unlock:
        action()
    _libc.munmap(address, size)
