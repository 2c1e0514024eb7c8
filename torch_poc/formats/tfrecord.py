"""read_tfrecord: the payloads of a TFRecord file, with both checksums verified."""

import struct
from dataclasses import dataclass

import numpy as np
import torch

from torch_poc.core.block import failed
from torch_poc.core.errors import Failure
from torch_poc.core.spec import Spec
from torch_poc.formats.framing import Framed
from torch_poc.formats.reader import Runs
from torch_poc.formats.records import NUMBER, OFFSET, SIZE, Records
from torch_poc.native import ops
from torch_poc.storage import codecs

_FRAME_BYTES = 16


def _checksum(data: bytes) -> bytes:
    return struct.pack("<I", ops.tfrecord_crc.default(torch.from_numpy(np.frombuffer(bytearray(data), np.uint8))))


def framed(payload: bytes) -> bytes:
    """A record as a file holds it."""
    length = struct.pack("<Q", len(payload))
    return b"".join([length, _checksum(length), payload, _checksum(payload)])


def _detect(name: str, head: bytes) -> str | None:
    """TensorFlow's users seldom name a file for its compression, and a plain one may start like a compressed one."""
    is_zlib = head[:1] == b"x" and int.from_bytes(head[:2], "big") % 31 == 0
    codec = "zlib" if is_zlib else codecs.detect(name, head)
    return codec if codec and head[8:12] != _checksum(head[:8]) else None


@dataclass(frozen=True, eq=False, repr=False)
class ReadTFRecord(Framed):
    name = "read_tfrecord"

    def spec(self) -> Spec:
        return Spec((), bytes)

    def bad_header(self, offset: int) -> str:
        return "its length fails its checksum. The file is damaged" + ("." if offset else ", or is no TFRecord file.")

    def runs(self, offset: int, record: int) -> Runs:
        with self.file.stream(offset, self.compression, _detect) as stream:
            for frames in self.frames(stream, ops.tfrecord_scan.default, offset, record):
                block, first = Records(frames.rows, frames.buffers, frames.files), 0
                # Failures come in blocks of their own, so that the good records keep their fast way to a batch.
                for bad in frames.marks.tolist():
                    number, start, size = frames.rows[bad, [NUMBER, OFFSET, SIZE]].tolist()
                    yield block[first:bad], start
                    error = self.damage(number, start, "its data fails its checksum.")
                    yield failed(Failure(error)), start + size + _FRAME_BYTES
                    first = bad + 1
                yield block[first:] if first else block, frames.end
