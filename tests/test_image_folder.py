import os
import re
import shutil

import pytest
from helpers import ROOT, run_python
from photos import encode, photo, write_folder

import torch_poc as tp
from torch_poc.testing import check_resume

LAYOUT = ["B/z.PNG", "a/10.jpg", "a/9.jpg", "a/deep-er/1.jpeg", "a/deep/0.webp", "a/deep/er/2.bmp", "é/\udcff.JPEG"]
ORDER = [0, 1, 2, 4, 3, 5, 6]


@pytest.fixture
def root(tmp_path):
    for name in [*LAYOUT, "a/notes.txt", "top.jpg"]:
        (path := tmp_path / "root" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(os.fsencode(name))
    return tmp_path / "root"


def test_order_labels_and_resume(root, random_blocks):
    (root / "a" / "._9.jpg").write_bytes(b"what macOS leaves")
    wanted = [
        {"image": os.fsencode(LAYOUT[i]), "label": "Baé".index(LAYOUT[i][0]), "path": str(root / LAYOUT[i])}
        for i in ORDER
    ]
    assert check_resume(lambda: tp.image_folder(root)) == wanted
    shuffled = check_resume(lambda: tp.image_folder(f"{root}/").shuffle(seed=0))
    assert shuffled != wanted and sorted(shuffled, key=wanted.index) == wanted
    assert tp.image_folder(root).shuffle().batch(2).classes == ["B", "a", "é"]
    assert len(tp.image_folder(root, extensions=".JPG", allow_empty=True)) == 2


@pytest.mark.gpu  # For torchvision, which the machines with a GPU have.
def test_beside_torchvision(root):
    from torchvision.datasets import ImageFolder

    theirs, ours = ImageFolder(root), tp.image_folder(root)
    assert [(x["path"], x["label"]) for x in ours] == theirs.samples and ours.classes == theirs.classes


def test_many_files_and_links(tmp_path):
    paths = write_folder(tmp_path / "real", 100, size=(8, 8))
    (tmp_path / "root").mkdir()
    (tmp_path / "root" / "all").symlink_to(tmp_path / "real")
    (batch,) = tp.image_folder(tmp_path / "root").batch(100)
    assert batch["image"] == [path.read_bytes() for path in paths]


def test_a_png_named_jpeg(tmp_path):
    write_folder(tmp_path, 2)[0].with_suffix(".JPEG").write_bytes(encode(photo(), "PNG"))
    assert [x["image"].shape[2] for x in tp.image_folder(tmp_path).decode_image()] == [photo().width, 64, 65]


def test_a_checkpoint_survives_a_move_but_not_a_new_file(root):
    next(iterator := iter(tp.image_folder(root)))
    moved = shutil.copytree(root, root.with_name("moved"))
    (resumed := iter(tp.image_folder(moved))).load_state_dict(iterator.state_dict())
    assert next(resumed)["image"] == b"a/10.jpg"
    (moved / "a" / "0.jpg").touch()
    with pytest.raises(tp.CheckpointError, match="7 images in 3 classes"):
        iter(tp.image_folder(moved)).load_state_dict(iterator.state_dict())


def test_what_is_refused(root):
    with pytest.raises(FileNotFoundError, match="one folder for each class"):
        tp.image_folder(root / "B")
    with pytest.raises(FileNotFoundError, match="absent"):
        tp.image_folder(root / "absent")
    with pytest.raises(ValueError, match="local folder"):
        tp.image_folder("memory://images")
    (root / ".ipynb_checkpoints").mkdir()
    with pytest.raises(FileNotFoundError, match=r"class number: \.ipynb_checkpoints"):
        tp.image_folder(root)
    assert next(iter(tp.image_folder(root, allow_empty=True)))["label"] == 1
    assert not hasattr(tp.range(1), "classes")


def test_the_example_learns_with_both_loaders():
    output = run_python(ROOT / "examples/train_images.py", "--steps", 12, "--size", 32, "--batch-size", 16)
    losses = re.findall(r"waited for data [\d.]+% of the time; loss (\S+) -> (\S+)", output)
    assert len(losses) == 2 and all(float(last) < float(first) for first, last in losses)
