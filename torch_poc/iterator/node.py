"""A dataset as one of `torchdata.nodes`."""

from typing import TYPE_CHECKING, Any

from torchdata.nodes import BaseNode

from torch_poc.iterator.handle import Iterator

if TYPE_CHECKING:
    from torch_poc.dataset import Dataset


class DatasetNode(BaseNode):  # type: ignore[misc]
    """`reset()` starts the next epoch, and `reset(state)` resumes. Its state is the pipeline's checkpoint."""

    def __init__(self, dataset: "Dataset[Any]") -> None:
        super().__init__()
        self.dataset = dataset
        self._iterator: Iterator[Any] = Iterator()

    def reset(self, initial_state: dict[str, Any] | None = None) -> None:
        super().reset(initial_state)
        self._iterator.initialize(self.dataset)
        if initial_state is not None:
            self._iterator.load_state_dict(initial_state)

    def next(self) -> Any:
        return next(self._iterator)

    def get_state(self) -> dict[str, Any]:
        return self._iterator.state_dict()
