"""Input pipelines for PyTorch: tf.data's model, exact resume, and a drop-in DataLoader."""

from torch_poc.core.errors import CheckpointError, DataError, UninitializedError, WorkerError
from torch_poc.core.node import AUTOTUNE, INFINITE, UNKNOWN
from torch_poc.core.spec import Spec
from torch_poc.dataset import Dataset
from torch_poc.dataset._names_handles import *  # noqa: F403
from torch_poc.dataset._names_images import *  # noqa: F403
from torch_poc.dataset._names_operators import *  # noqa: F403
from torch_poc.dataset._names_ranks import *  # noqa: F403
from torch_poc.dataset._names_records import *  # noqa: F403
from torch_poc.dataset._names_tables import *  # noqa: F403
from torch_poc.dataset.readers import list_files, read_tokens
from torch_poc.dataset.sources import from_sequence, from_tensor_slices, from_tensors, range
from torch_poc.iterator import Iterator
from torch_poc.loader import DataLoader
from torch_poc.profile import profile
from torch_poc.runtime.placement import place_workers, worker_device

__version__ = "0.1.0"

__all__ = [
    "AUTOTUNE",
    "INFINITE",
    "UNKNOWN",
    "CheckpointError",
    "DataError",
    "DataLoader",
    "Dataset",
    "Iterator",
    "Spec",
    "UninitializedError",
    "WorkerError",
    "from_sequence",
    "from_tensor_slices",
    "from_tensors",
    "list_files",
    "place_workers",
    "profile",
    "range",
    "read_tokens",
    "worker_device",
]
