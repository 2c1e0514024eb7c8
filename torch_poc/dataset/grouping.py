"""Dataset's methods that group elements."""

from collections.abc import Callable, Sequence
from numbers import Real
from typing import TYPE_CHECKING, Any, get_args

from torch_poc.core.errors import function, integer
from torch_poc.core.pad import with_tuples
from torch_poc.dataset.base import Base
from torch_poc.ops.batch import Batch
from torch_poc.ops.batch_by_size import BatchBySize
from torch_poc.ops.bucket import BucketByLength
from torch_poc.ops.map import Map
from torch_poc.ops.pack import Method, Overlong, Pack
from torch_poc.ops.padded_batch import PaddedBatch
from torch_poc.ops.unbatch import Unbatch
from torch_poc.ops.window import Window

if TYPE_CHECKING:
    from torch_poc.dataset import Dataset


class Grouping(Base):
    def batch(
        self, batch_size: int, drop_last: bool = False, collate_fn: Callable[[list[Any]], Any] | None = None
    ) -> "Dataset[Any]":
        """Stack each `batch_size` elements into one with the same tree.

        Numbers, arrays, tensors and lists of numbers stack into tensors, and other leaves gather in a list.
        A batch that holds a failed element fails as a whole, so the count of batches stays true.

        Args:
            drop_last: Whether to leave out a short last batch.
            collate_fn: Makes a batch from a list of elements, in place of stacking.

        Example:
            >>> list(tp.range(5).batch(3))
            [tensor([0, 1, 2]), tensor([3, 4])]
        """
        step = Batch(self.node, integer("batch", "batch_size", batch_size, 1), bool(drop_last), collate_fn is None)
        return self._then(step if collate_fn is None else Map(step, function("batch", "collate_fn", collate_fn)))

    def padded_batch(
        self, batch_size: int, padded_shapes: Any = None, padding_values: Any = None, drop_last: bool = False
    ) -> "Dataset[Any]":
        """`batch`, with each array, tensor and list of numbers padded at the end of every dimension.

        Args:
            padded_shapes: A shape, or a tree of them; a dict may leave fields out. A dimension that is None or not
                given takes the batch's largest size. An element that is larger is an error.
            padding_values: One number, or such a tree of them; 0 by default.

        Example:
            >>> next(iter(tp.from_tensor_slices([[1], [2, 3]]).padded_batch(2, padding_values=-1))).tolist()
            [[1, -1], [2, 3]]
        """
        size = integer("padded_batch", "batch_size", batch_size, 1)
        return self._then(
            PaddedBatch(self.node, size, bool(drop_last), True, with_tuples(padded_shapes), padding_values)
        )

    def bucket_by_sequence_length(
        self,
        element_length_func: Callable[[Any], Any],
        bucket_boundaries: Sequence[int],
        bucket_batch_sizes: Sequence[int],
        padded_shapes: Any = None,
        padding_values: Any = None,
        pad_to_bucket_boundary: bool = False,
        no_padding: bool = False,
        drop_last: bool = False,
    ) -> "Dataset[Any]":
        """Padded batches of similar lengths. Each comes when its bucket is full, and what is left at the end.

        A restore reads again the stretches of the input in which the unfinished batches lie.

        Args:
            bucket_boundaries: Rising lengths. One that equals a boundary goes to the bucket above.
            bucket_batch_sizes: One for each bucket, so one more than there are boundaries.
            pad_to_bucket_boundary: Pad to the bucket's boundary minus one: each None in `padded_shapes`, and the
                first dimension of a field that it leaves out. An element of the last bucket is then an error.
            no_padding: Stack as `batch` does.
        """
        name = "bucket_by_sequence_length"
        step = BucketByLength(
            self.node,
            function(name, "element_length_func", element_length_func),
            tuple(integer(name, "a boundary", edge) for edge in bucket_boundaries),
            tuple(integer(name, "a batch size", size, 1) for size in bucket_batch_sizes),
            with_tuples(padded_shapes),
            padding_values,
            bool(pad_to_bucket_boundary),
            bool(no_padding),
            bool(drop_last),
        )
        return self._then(step)

    def batch_by_size(
        self,
        size_fn: Callable[[Any], Any],
        max_size: float,
        buffer_size: int,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        group: int = 1,
        *,
        padded: bool = True,
        padding_values: Any = None,
        seed: int = 0,
    ) -> "Dataset[Any]":
        """Padded batches under a budget of tokens or seconds. An element that is over it alone is an error.

        Each run of `buffer_size` elements is sorted by `size_fn(element)` and cut into batches, which come in a
        random order, a new one each epoch. A restore reads one run again.

        Args:
            collate_fn: Makes a batch from a list of elements, in place of padding them.
            group: This many batches of similar sizes come in a row, so that as many ranks take equal time. A few
                batches of each run are halved to fill its last group.
            padded: Whether a batch costs its count times its largest size, or else the sum of its sizes.

        Example:
            >>> words = tp.from_tensor_slices(["a", "bbb", "c", "dd", "eee"])
            >>> sorted(words.batch_by_size(len, 6, buffer_size=100))
            [['a', 'c', 'dd'], ['bbb', 'eee']]
        """
        name = "batch_by_size"
        if not (isinstance(max_size, Real) and max_size > 0):
            raise ValueError(f"{name}: max_size must be a number above 0, not {max_size!r}.")
        step = BatchBySize(
            self.node,
            function(name, "size_fn", size_fn),
            float(max_size),
            integer(name, "buffer_size", buffer_size, 1),
            collate_fn is None,
            integer(name, "group", group, 1),
            bool(padded),
            padding_values,
            integer(name, "seed", seed),
        )
        return self._then(step if collate_fn is None else Map(step, function(name, "collate_fn", collate_fn)))

    def pack(
        self,
        length: int,
        method: Method = "concatenate",
        *,
        overlong: Overlong | None = None,
        padding_values: Any = None,
        max_segments: int | None = None,
        buffer_size: int = 1000,
        drop_last: bool = False,
    ) -> "Dataset[Any]":
        """Rows of `length` tokens, each made of several documents.

        A document is an array, tensor or list, or a dict of equally long ones, which are cut at the same points.
        A row is a dict of those fields ("tokens" for a bare document), with integers as int64, and two more:
        "segment_ids" numbers its documents from 1, and "positions" counts from 0 in each. Both are 0 in padding.

        Args:
            method: "concatenate" keeps the order, and cuts documents at the rows' ends. "first_fit" keeps them
                whole, and puts each into the first row with room.
            overlong: For a document longer than a row: "split", "truncate", "drop" or "error". By default
                "concatenate" splits it, and for "first_fit" it is an error.
            padding_values: A number, or a dict by field; 0 by default. "labels" gets -100 unless a dict names it.
            max_segments: The most documents in a row.
            buffer_size: How many documents "first_fit" packs at a time.
            drop_last: Whether "concatenate" leaves out an unfinished last row.

        Example:
            >>> rows = tp.from_tensor_slices([[1, 2, 3], [4, 5]]).pack(4)
            >>> [(row["tokens"].tolist(), row["segment_ids"].tolist()) for row in rows]
            [([1, 2, 3, 4], [1, 1, 1, 2]), ([5, 0, 0, 0], [1, 0, 0, 0])]
        """
        overlong = overlong or ("split" if method == "concatenate" else "error")
        for name, value, known in (("method", method, get_args(Method)), ("overlong", overlong, get_args(Overlong))):
            if value not in known:
                raise ValueError(f"pack: {name} must be one of {known}, not {value!r}.")
        if drop_last and method == "first_fit":
            raise ValueError('pack: drop_last is for method="concatenate"; with "first_fit" any row may have padding.')
        length, buffer_size = integer("pack", "length", length, 1), integer("pack", "buffer_size", buffer_size, 1)
        most = None if max_segments is None else integer("pack", "max_segments", max_segments, 1)
        return self._then(Pack(self.node, length, method, overlong, padding_values, most, buffer_size, bool(drop_last)))

    def window(self, size: int, shift: int | None = None, stride: int = 1, drop_last: bool = False) -> "Dataset[Any]":
        """Lists of `size` elements that lie `stride` apart. One starts every `shift` elements, `size` by default.

        Example:
            >>> list(tp.range(5).window(3, shift=2))
            [[0, 1, 2], [2, 3, 4], [4]]
        """
        size = integer("window", "size", size, 1)
        shift = size if shift is None else integer("window", "shift", shift, 1)
        return self._then(Window(self.node, size, shift, integer("window", "stride", stride, 1), bool(drop_last)))

    def unbatch(self) -> "Dataset[Any]":
        """The rows of each element, whose leaves are tensors, arrays, lists or `tp.Ragged`s of one length.

        Rows are views of their batch. A flat host tensor of int64, float64 or bool gives Python numbers.

        Example:
            >>> list(tp.range(3).batch(2).unbatch())
            [0, 1, 2]
        """
        return self._then(Unbatch(self.node))
