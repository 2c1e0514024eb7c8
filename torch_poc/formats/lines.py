"""read_lines: the lines of a text file."""

from dataclasses import dataclass

from torch_poc.core.block import Objects
from torch_poc.core.collate import Allocator, heap
from torch_poc.core.errors import Failure
from torch_poc.core.spec import Spec
from torch_poc.formats.text import BAD_ENCODING, Framing, MakeBlock, TextReader, TextRecords, Window


class Lines(TextRecords):
    step = "read_lines"

    def load(self, allocate: Allocator = heap) -> Objects:
        return self.parsed(bytes.decode, lambda _, i: Failure(self.complaint(BAD_ENCODING, i)))


@dataclass(frozen=True, eq=False, repr=False)
class ReadLines(TextReader):
    name = "read_lines"
    skip_blank: bool

    def spec(self) -> Spec:
        return Spec((), str)

    def begin(self, window: Window) -> tuple[Framing, MakeBlock]:
        return Framing(self.max_record_bytes, self.skip_blank), Lines
