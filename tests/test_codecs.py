"""Decompression gives the same bytes wherever its reads and pieces end."""

import gzip
import io
import random
import zlib

import pytest

import torch_poc as tp
from torch_poc.storage import File, codecs


def named_gzip(data):
    with gzip.GzipFile("a name.txt", "wb", fileobj=(out := io.BytesIO())) as file:
        file.write(data)
    return out.getvalue()


@pytest.mark.parametrize(("codec", "compress"), [("gzip", named_gzip), ("zlib", zlib.compress)])
def test_streams_end_to_end(tmp_path, monkeypatch, codec, compress):
    rng, path = random.Random(0), tmp_path / "file"
    for _ in range(300):
        monkeypatch.setattr(codecs, "_INPUT_BYTES", rng.choice([1, 2, 7, 30, 1000]))
        monkeypatch.setattr(codecs, "_OUTPUT_BYTES", rng.choice([1, 10, 100, 1000]))
        parts = [bytes(rng.choices(b"aaab", k=rng.choice([0, 1, 100, 1000, 1001]))) for _ in range(rng.randint(1, 3))]
        path.write_bytes(b"".join(map(compress, parts)))
        with File.of(path).stream(0, codec) as stream:
            assert stream.readall() == b"".join(parts)


@pytest.mark.parametrize("extra", [-1, 0, 1, 300, 40_000])
def test_a_stream_that_ends_near_the_end_of_a_piece(tmp_path, extra):
    (path := tmp_path / "file").write_bytes(gzip.compress(data := b"a" * (codecs._OUTPUT_BYTES + extra)))
    with File.of(path).stream() as stream:
        assert stream.readall() == data


@pytest.mark.parametrize("name", ["a.txt.gz", "a.txt.zst"])
def test_a_compressed_file_of_no_bytes_is_cut_off(tmp_path, name):
    (tmp_path / name).touch()
    for read in (tp.read_lines, tp.read_tfrecord):
        with pytest.raises(tp.DataError, match="cut off"):
            list(read(tmp_path / name))
