"""Public names."""

from torch_poc.dataset.readers import read_tar, read_tfrecord
from torch_poc.dataset.writers import write_tar, write_tfrecord, write_tokens

__all__ = ["read_tar", "read_tfrecord", "write_tar", "write_tfrecord", "write_tokens"]
