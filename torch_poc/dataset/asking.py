"""Dataset's methods that explain a pipeline."""

from torch_poc.dataset.base import Base


class Asking(Base):
    pass
