"""Input pipelines for PyTorch: tf.data's model, exact resume, and a drop-in DataLoader."""

from torch_poc.core.errors import CheckpointError, DataError, UninitializedError, WorkerError
from torch_poc.core.external import ExternalStateWarning
from torch_poc.core.functions import register_function
from torch_poc.core.node import AUTOTUNE, INFINITE, UNKNOWN
from torch_poc.core.ragged import Ragged
from torch_poc.core.spec import Spec
from torch_poc.dataset import Dataset
from torch_poc.dataset.folders import image_folder
from torch_poc.dataset.mixing import choose_from_datasets, sample_from_datasets, zip
from torch_poc.dataset.ranks import gather_state
from torch_poc.dataset.readers import list_files, read_tar, read_tfrecord, read_tokens
from torch_poc.dataset.sources import from_generator, from_sequence, from_tensor_slices, from_tensors, range
from torch_poc.dataset.tables import read_csv, read_jsonl, read_lines, read_parquet
from torch_poc.dataset.writers import write_tar, write_tfrecord, write_tokens
from torch_poc.graph import GraphError, from_graph, to_graph
from torch_poc.iterator import Iterator
from torch_poc.loader import DataLoader
from torch_poc.profile import profile
from torch_poc.runtime.custom_devices import register_device
from torch_poc.runtime.handles import copy_to, resolve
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
    "ExternalStateWarning",
    "GraphError",
    "Iterator",
    "Ragged",
    "Spec",
    "UninitializedError",
    "WorkerError",
    "choose_from_datasets",
    "copy_to",
    "from_generator",
    "from_graph",
    "from_sequence",
    "from_tensor_slices",
    "from_tensors",
    "gather_state",
    "image_folder",
    "list_files",
    "place_workers",
    "profile",
    "range",
    "read_csv",
    "read_jsonl",
    "read_lines",
    "read_parquet",
    "read_tar",
    "read_tfrecord",
    "read_tokens",
    "register_device",
    "register_function",
    "resolve",
    "sample_from_datasets",
    "to_graph",
    "worker_device",
    "write_tar",
    "write_tfrecord",
    "write_tokens",
    "zip",
]
