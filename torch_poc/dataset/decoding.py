"""Dataset's methods that parse records."""

from torch_poc.dataset.base import Base


class Decoding(Base):
    pass
