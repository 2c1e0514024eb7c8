"""Public names."""

from torch_poc.dataset.ranks import gather_state

__all__ = ["gather_state"]
