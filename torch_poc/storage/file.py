"""The description of a file, and the ways to open it."""

import io
import os
import stat
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from torch_poc.storage import codecs
from torch_poc.storage.streams import Local, Pieces, Seekable

PathLike: TypeAlias = "str | os.PathLike[str]"


@dataclass(frozen=True)
class File:
    path: str
    """An absolute path, or a URL with its credentials hidden."""
    size: int
    access: dict[str, Any] | None = field(default=None, repr=False, compare=False)
    """What else it takes to reach a remote file. It is secret."""

    @classmethod
    def of(cls, path: PathLike, storage_options: Mapping[str, Any] | None = None) -> "File":
        path = os.path.abspath(os.path.expanduser(path))
        status = os.stat(path)
        if stat.S_ISDIR(status.st_mode):
            raise IsADirectoryError(f"{path} is a directory. Use list_files({f'{path}/*'!r}) and interleave.")
        if not stat.S_ISREG(status.st_mode):
            raise ValueError(f"{path} is a pipe or a device, which cannot be read again to resume. Save it to a file.")
        return cls(path, status.st_size)

    @property
    def name(self) -> str:
        """The last part of the path."""
        return (self.path.partition("?")[0] if self.path.startswith("http") else self.path).rpartition("/")[2]

    @property
    def identity(self) -> dict[str, str]:
        """For fingerprints. It holds no folder, so that a checkpoint survives a move of the data."""
        return {"path": self.name, "size": str(self.size)}

    def open(self, *, sequential: bool = False) -> Seekable:
        """The stored bytes. A remote file is fetched ahead of need if it is to be read in sequence."""
        return Local(self.path, self.size)

    def stream(
        self,
        offset: int = 0,
        compression: str | None = "auto",
        detect: Callable[[str, bytes], str | None] = codecs.detect,
    ) -> io.RawIOBase:
        """The decompressed bytes from `offset` on. A compressed file gets there by decompressing what lies before.

        Args:
            compression: A codec's name, None for a plain file, or "auto".
            detect: For "auto": tells the codec from the file's name and first bytes.
        """
        source = self.open(sequential=True)
        try:
            if compression == "auto":
                compression = detect(self.name, source.read(codecs.HEAD_BYTES) or b"")
        except BaseException:
            source.close()
            raise
        source.seek(offset)
        return source if compression is None else Pieces(codecs.decompress(source, compression), source, offset)


def read_bytes(path: PathLike, storage_options: Mapping[str, Any] | None = None) -> bytes:
    """A whole file, as it is stored."""
    with open(os.path.expanduser(path), "rb", buffering=0) as file:
        return file.readall()
