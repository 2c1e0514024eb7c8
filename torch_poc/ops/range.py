"""range: evenly spaced integers."""

from dataclasses import dataclass

from torch_poc.core.block import Block, Columns, Indices
from torch_poc.core.spec import Spec
from torch_poc.ops.indexed import Indexed


@dataclass(frozen=True, eq=False, repr=False)
class Range(Indexed):
    name = "range"
    start: int
    stop: int
    step: int

    def __post_init__(self) -> None:
        if self.step == 0:
            raise ValueError("range: step must not be 0.")
        if not -(2**63) <= min(self.start, self.stop, self.step) <= max(self.start, self.stop, self.step) < 2**63:
            raise ValueError(f"range: {self.start}, {self.stop} and {self.step} must all fit in int64.")

    def cardinality(self) -> int:
        return max(0, -((self.start - self.stop) // self.step))

    def spec(self) -> Spec:
        return Spec((), int)

    def gather(self, positions: Indices) -> Block:
        return Columns([(positions if self.step == 1 else positions * self.step) + self.start])
