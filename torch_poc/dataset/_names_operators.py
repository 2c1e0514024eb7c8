"""Public names."""

from torch_poc.core.ragged import Ragged

__all__ = ["Ragged"]
