"""Dataset's methods that decode images."""

from torch_poc.dataset.base import Base


class Imaging(Base):
    pass
