"""list_files: the paths that match a pattern, sorted."""

import glob
import hashlib
import os
from collections.abc import Iterable
from dataclasses import dataclass

from torch_poc.core.block import Block, Indices, Objects
from torch_poc.core.spec import Spec
from torch_poc.ops.indexed import Indexed


def find(patterns: "str | os.PathLike[str] | Iterable[str | os.PathLike[str]]") -> dict[str, int]:
    """The size of each matching file, by path."""
    sizes = {}
    for pattern in [patterns] if isinstance(patterns, str | os.PathLike) else patterns:
        pattern = os.path.expanduser(pattern)
        paths = [pattern] if os.path.isfile(pattern) else sorted(glob.glob(pattern, recursive=True))
        found = {path: os.path.getsize(path) for path in paths if not os.path.isdir(path)}
        if not found:
            hint = f" It is a directory: try {os.path.join(pattern, '*')!r}." if os.path.isdir(pattern) else ""
            raise FileNotFoundError(f"list_files: no file matches {pattern!r}.{hint}")
        sizes.update(found)
    if not sizes:
        raise FileNotFoundError("list_files: the list of patterns is empty.")
    return dict(sorted(sizes.items()))


@dataclass(frozen=True, eq=False, repr=False)
class ListFiles(Indexed):
    name = "list_files"
    paths: list[str]
    sizes: list[int]

    def cardinality(self) -> int:
        return len(self.paths)

    def spec(self) -> Spec:
        return Spec((), str)

    def gather(self, positions: Indices) -> Block:
        return Objects([self.paths[i] for i in positions.tolist()])

    def identity(self) -> dict[str, str]:
        """Relative names and sizes, so that a checkpoint survives a move of the data."""
        root = len(os.path.commonprefix(self.paths).rpartition("/")[0])  # noqa: RUF071
        names = [path[root:].lstrip("/") for path in self.paths]
        digest = hashlib.blake2b(repr((names, self.sizes)).encode(), digest_size=8).hexdigest()
        return {"files": f"{len(names)} files of {sum(self.sizes)} bytes in all ({digest})"}

    def label(self) -> str:
        return f"list_files({len(self.paths)} files from {self.paths[0]!r})"
