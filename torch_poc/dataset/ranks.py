"""Dataset's methods that share a stream among ranks."""

from torch_poc.dataset.base import Base


class Ranks(Base):
    pass
