"""The function that starts a pipeline from a folder of images."""

import os
from collections.abc import Iterable
from typing import Any

from torch_poc.dataset import Dataset
from torch_poc.images.folder import EXTENSIONS, ImageFolder
from torch_poc.storage import is_url


def image_folder(
    root: "str | os.PathLike[str]", *, extensions: Iterable[str] = EXTENSIONS, allow_empty: bool = False
) -> Dataset[dict[str, Any]]:
    """The images under `root/<class>/`, in the order and with the class numbers of torchvision's `ImageFolder`.

    An element has the file's bytes as "image", its class number as "label", and its "path"; the dataset's
    `classes` has the names. Files are listed once, here, and read only when they are needed, so `shuffle()` is free.

    Args:
        extensions: How the names of image files end, in either case.
        allow_empty: Whether a folder without images is a class, or an error.
    """
    if is_url(root := os.fspath(root)):
        raise ValueError("image_folder: the root must be a local folder. Pack remote images for tp.read_tar.")
    endings = tuple(ending.lower() for ending in ([extensions] if isinstance(extensions, str) else extensions))
    return Dataset(ImageFolder.scan(os.path.abspath(os.path.expanduser(root)), endings, allow_empty))
