"""The engine's `interleave` and `poc` as `IterDataPipe`s. Importing this module adds both methods to every pipe.

They behave as pipes do: in a DataLoader each worker runs its own copy, so shard before or after them.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

from torch.utils.data import MapDataPipe, functional_datapipe

from torch_poc.core.errors import function
from torch_poc.core.node import AUTOTUNE, UNKNOWN
from torch_poc.dataset import Dataset
from torch_poc.dataset.sources import from_generator, from_sequence
from torch_poc.iterator.pipe import Pipe, next_pass
from torch_poc.runtime.devices import DeviceLike
from torch_poc.runtime.epochs import Epochs

__all__ = ["Interleaver", "Poc"]


class _Step(Pipe):
    """One of the engine's steps over a pipe. That stays an attribute, where torch finds it to seed and shard it."""

    def __init__(self, pipe: Iterable[Any]) -> None:
        self.source_datapipe = pipe
        self._epochs = Epochs()
        self.step(_source(pipe))  # So that wrong arguments are refused here.

    def step(self, source: Dataset[Any]) -> Dataset[Any]:
        raise NotImplementedError

    def pipeline(self) -> Dataset[Any]:
        # Ranks share a pipe through its `sharding_filter`, which is no step of this pipeline.
        return next_pass(self.step(_source(self.source_datapipe)).replicate(), self._epochs)

    def _source_cardinality(self) -> int:
        source: Any = self.source_datapipe
        if isinstance(source, Pipe | Dataset):
            return source.cardinality()
        with suppress(TypeError, NotImplementedError):
            return len(source)
        return UNKNOWN


@functional_datapipe("interleave")
class Interleaver(_Step):
    """Turns each element into a pipe, a `tp.Dataset` or another iterable, and takes from several in turn.

    The order is tf.data's; see `tp.Dataset.interleave`.

    Example:
        >>> from torch.utils.data.datapipes.iter import IterableWrapper
        >>> list(IterableWrapper([0, 10]).interleave(lambda i: range(i, i + 3), 2, 2))
        [0, 1, 10, 11, 2, 12]
    """

    def __init__(
        self,
        pipe: Iterable[Any],
        fn: Callable[[Any], Iterable[Any]],
        cycle_length: int = AUTOTUNE,
        block_length: int = 1,
    ) -> None:
        self.fn, self.cycle_length, self.block_length = function("Interleaver", "fn", fn), cycle_length, block_length
        super().__init__(pipe)

    def step(self, source: Dataset[Any]) -> Dataset[Any]:
        return source.interleave(partial(_inner, self.fn), self.cycle_length, self.block_length)

    def cardinality(self) -> int:
        return 0 if self._source_cardinality() == 0 else UNKNOWN


def _inner(fn: Callable[[Any], Any], element: Any) -> Any:
    result = fn(element)
    if not isinstance(result, Iterable | MapDataPipe):
        raise TypeError(f"Interleaver: fn must return a pipe or another iterable, not {type(result).__name__}.")
    return result if isinstance(result, Dataset) else _source(result)


def _source(pipe: Any) -> Dataset[Any]:
    return from_sequence(pipe) if isinstance(pipe, MapDataPipe) else from_generator(lambda: pipe)


@functional_datapipe("poc")
class Poc(_Step):
    """Marks each element's first tensor with 666 on the CPU, or 777 on a GPU; see `tp.Dataset.poc`."""

    def __init__(
        self,
        pipe: Iterable[Any],
        input_device: DeviceLike,
        output_device: DeviceLike,
        process_on: DeviceLike,
        output_spec: Any = None,
        fail_on_device_mismatch: bool = True,
    ) -> None:
        self.arguments = input_device, output_device, process_on, output_spec, fail_on_device_mismatch
        super().__init__(pipe)

    def step(self, source: Dataset[Any]) -> Dataset[Any]:
        return source.poc(*self.arguments)

    def cardinality(self) -> int:
        return self._source_cardinality()
