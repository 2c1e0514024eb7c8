import random

import pytest

from torch_poc.core.cursor import Pacer


@pytest.fixture
def random_blocks(monkeypatch):
    """Blocks of seeded random sizes, in place of those that timing would choose."""
    sizes = random.Random(0)
    monkeypatch.setattr(Pacer, "size", property(lambda _: sizes.choice([1, 2, 3, 7, 64]), lambda *_: None), False)
