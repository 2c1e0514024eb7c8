"""Encoded images from each kind of file feed decode_image."""

import io
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from helpers import text_of
from photos import NAMES, decode, encode, on_each_device, photo

import torch_poc as tp
from torch_poc.testing import check_resume

FILES = [encode(photo(NAMES[i % 4], (60 + i, 40)), "PNG" if i == 1 else "JPEG") for i in range(7)]


def from_tar(path, files):
    with tarfile.open(path, "w") as tar:
        for i, file in enumerate(files):
            for name, data in ((f"sample{i}.image", file), (f"sample{i}.cls", b"%d" % i)):
                (member := tarfile.TarInfo(name)).size = len(data)
                tar.addfile(member, io.BytesIO(data))
    return tp.read_tar(path)


def from_tfrecord(path, files):
    tp.write_tfrecord(path, [{"image": file, "label": i} for i, file in enumerate(files)])
    return tp.read_tfrecord(path).parse_example({"image": tp.Spec((), bytes), "label": tp.Spec((), torch.int64)})


def from_parquet(path, files):
    pq.write_table(pa.table({"image": files, "label": range(len(files))}), path)
    return tp.read_parquet(path)


def from_hugging_face(path, files):
    return from_parquet(path, [{"bytes": file, "path": f"sample{i}.jpg"} for i, file in enumerate(files)])


@on_each_device
@pytest.mark.parametrize(
    ("source", "name"),
    [
        (from_tar, "sample4"),
        (from_tfrecord, "record 4"),
        (from_parquet, "record 4"),
        (from_hugging_face, "sample4.jpg"),
    ],
)
def test_images_decode_and_damage_is_named(tmp_path, device, source, name):
    ds = source(tmp_path / "shard", [*FILES[:4], FILES[4][:-200], *FILES[5:]])
    ds = ds.batch(3).decode_image("image", 16, dtype=torch.uint8, device=device)
    with pytest.raises(tp.DataError, match="cut short") as caught:
        list(ds)
    assert name in text_of(caught.value) and str(tmp_path / "shard") in text_of(caught.value)
    stream = check_resume(ds.ignore_errors(keep_batch_size=True))
    assert [len(batch["image"]) for batch in stream] == [3, 3]
    assert torch.equal(torch.cat([b["image"] for b in stream]), decode(FILES[:4] + FILES[5:], 16, device=device))
