"""padded_batch: consecutive elements, padded to one shape and stacked."""

from dataclasses import dataclass
from typing import Any

from torch_poc.core.pad import Padder
from torch_poc.ops.batch import Batch


@dataclass(frozen=True, eq=False, repr=False)
class PaddedBatch(Batch):
    name = "padded_batch"
    padded_shapes: Any = None
    padding_values: Any = None

    def __post_init__(self) -> None:
        if self.padded_shapes is not None:
            self.spec()

    def combine(self) -> Padder:
        return Padder(self.padded_shapes, self.padding_values)

    def spec(self) -> Any:
        return self.combine().spec(self.input.spec(), self.batch_size if self.drop_last else None)
