"""Public names."""

from torch_poc.dataset.folders import image_folder

__all__ = ["image_folder"]
