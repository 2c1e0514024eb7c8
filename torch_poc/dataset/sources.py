"""The functions that start a pipeline from numbers or from data in memory."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch_poc.core import spec
from torch_poc.core.errors import function, integer
from torch_poc.dataset import Dataset
from torch_poc.ops.generator import FromGenerator, is_node
from torch_poc.ops.range import Range
from torch_poc.ops.sequence import FromSequence
from torch_poc.ops.tensors import FromTensors, FromTensorSlices


def range(start: int, stop: int | None = None, step: int = 1) -> Dataset[int]:
    """The integers of Python's `range`. They batch as int64.

    Example:
        >>> list(tp.range(2, 8, 3))
        [2, 5]
    """
    if stop is None:
        start, stop = 0, start
    return Dataset(
        Range(integer("range", "start", start), integer("range", "stop", stop), integer("range", "step", step))
    )


def from_tensors(tensors: Any) -> Dataset[Any]:
    """One element: a copy of `tensors`, which may be any tree."""
    return Dataset(FromTensors(tensors))


def from_tensor_slices(tensors: Any) -> Dataset[Any]:
    """One element for each row of a tree of tensors, arrays and lists. Rows are copied as they are read.

    Example:
        >>> list(tp.from_tensor_slices({"id": [1, 2], "name": ["a", "b"]}))
        [{'id': 1, 'name': 'a'}, {'id': 2, 'name': 'b'}]
    """
    return Dataset(FromTensorSlices(tensors))


def from_sequence(sequence: Any, *, output_spec: Any = None) -> Dataset[Any]:
    """`sequence[0]`, `sequence[1]` and so on, for anything with `__len__` and `__getitem__`.

    That includes torch's map-style datasets. The length is read once, here. Items are not copied.
    """
    if not (hasattr(sequence, "__len__") and hasattr(sequence, "__getitem__")) or isinstance(sequence, Dataset):
        raise TypeError(
            f"from_sequence: expected something with __len__ and __getitem__, not {type(sequence).__name__}."
        )
    return Dataset(
        FromSequence(Range(0, len(sequence), 1), sequence, output_spec=spec.declared("from_sequence", output_spec))
    )


def from_generator(generator: Any, args: Iterable[Any] = (), *, output_spec: Any = None) -> Dataset[Any]:
    """The elements of `generator(*args)`, which is called once a pass. Their arrays and tensors are copied.

    It may also be anything that can be iterated again, such as an `IterableDataset`, a DataPipe or a torchdata
    node. Those may shard themselves, and so are refused in several workers of torch's DataLoader. A restore starts
    the source again and passes over what it gave, so it is exact only if the source repeats itself.

    Example:
        >>> list(tp.from_generator(lambda n: (i * i for i in range(n)), [3]))
        [0, 1, 4]
    """
    if isinstance(generator, Iterator) and not is_node(generator):
        raise TypeError(
            f"from_generator: a {type(generator).__name__} is spent after one pass, and cannot resume. "
            "Give the function that makes it."
        )
    if isinstance(generator, type) or not hasattr(generator, "__iter__"):
        function("from_generator", "generator", generator)
    return Dataset(FromGenerator(generator, tuple(args), spec.declared("from_generator", output_spec)))
