"""Public names."""

from torch_poc.core.ragged import Ragged
from torch_poc.dataset.mixing import choose_from_datasets, sample_from_datasets, zip
from torch_poc.dataset.sources import from_generator

__all__ = ["Ragged", "choose_from_datasets", "from_generator", "sample_from_datasets", "zip"]
