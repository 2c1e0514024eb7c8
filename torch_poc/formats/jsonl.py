"""read_jsonl: one JSON value a line."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

from torch_poc.core.block import Objects
from torch_poc.core.collate import Allocator, heap
from torch_poc.core.errors import Failure
from torch_poc.formats.text import BAD_ENCODING, Framing, MakeBlock, TextReader, TextRecords, Window
from torch_poc.storage import require


@cache
def json_parser() -> Callable[[bytes], Any]:
    return require("msgspec.json", "tables", "reading JSON Lines").Decoder().decode  # type: ignore[no-any-return]


class JsonLines(TextRecords):
    step = "read_jsonl"

    def load(self, allocate: Allocator = heap) -> Objects:
        return self.parsed(json_parser(), self._leniently)

    def _leniently(self, line: bytes, position: int) -> Any:
        """msgspec keeps to the standard, which lacks some of what Python writes: NaN, and halves of characters."""
        try:
            return json.loads(line.decode("utf-8-sig"))
        except UnicodeDecodeError:
            what = BAD_ENCODING
        except json.JSONDecodeError as error:
            what = f"the line is not one whole JSON value: {error.msg.removesuffix(' at')} at column {error.colno}."
            if line.strip() in (b"[", b"{") or line.rstrip().endswith(b","):
                what += " If the file is one JSON document, and not JSON Lines, use tp.from_sequence(json.load(file))."
        except (ValueError, RecursionError) as error:
            what = f"it is past a limit of Python's: {error}."
        return Failure(self.complaint(what, position))


@dataclass(frozen=True, eq=False, repr=False)
class ReadJsonl(TextReader):
    name = "read_jsonl"
    max_depth: int

    def begin(self, window: Window) -> tuple[Framing, MakeBlock]:
        return Framing(self.max_record_bytes, skip_blank=True, most_depth=self.max_depth), JsonLines
