"""Dataset's methods that parse records."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from torch_poc.core.errors import integer
from torch_poc.core.spec import Spec
from torch_poc.dataset.base import Base
from torch_poc.formats.decode import Decode
from torch_poc.formats.example import ParseExample
from torch_poc.formats.features import Feature
from torch_poc.formats.framing import MAX_RECORD_BYTES

if TYPE_CHECKING:
    from torch_poc.dataset import Dataset


class Decoding(Base):
    def parse_example(
        self,
        spec: Mapping[str, Spec] | None = None,
        *,
        sequences: Mapping[str, Spec] | None = None,
        defaults: Mapping[str, Any] | None = None,
    ) -> "Dataset[dict[str, Any]]":
        """Parse serialized `tf.train.Example`s into dicts. Before `batch` or after it, batches and speed are the same.

        Args:
            spec: A `tp.Spec` for each wanted feature, of int64, float32, bytes or str. A shape that starts with None
                has any length, and its batch is a `tp.Ragged`. Without a spec, every feature comes, in that way.
            sequences: The same for the feature lists of a `SequenceExample`, with a first None for the steps.
            defaults: Values for the features that a record may lack. One of variable length is empty by default.
        """
        for name, given in (("spec", spec), ("sequences", sequences), ("defaults", defaults)):
            if not isinstance(given, Mapping | None):
                raise TypeError(f"parse_example: {name} must be a dict by feature name, not {given!r}.")
        single, lists, defaults = spec or {}, sequences or {}, defaults or {}
        if unknown := defaults.keys() - single.keys() - lists.keys():
            raise ValueError(f"parse_example: there are defaults for {sorted(unknown)}, which the spec does not name.")
        if both := single.keys() & lists.keys():
            raise ValueError(f"parse_example: {sorted(both)} cannot be in both spec and sequences.")
        wanted = tuple(
            tuple(Feature.of(key, leaf, key in lists, defaults)) for key, leaf in {**single, **lists}.items()
        )
        return self._then(ParseExample(self.node, None if spec is None and sequences is None else wanted))

    def decode(
        self, *, images: bool = True, allow_pickle: bool = False, max_field_bytes: int = MAX_RECORD_BYTES
    ) -> "Dataset[dict[str, Any]]":
        """Decode the fields of `read_tar`'s samples by extension, before `batch` or after it. Others stay bytes.

        npy gives an array, npz a dict of arrays, json its value, txt a string, cls an integer, and an image a uint8
        tensor of shape (3, height, width).

        Args:
            images: False leaves images as bytes, for `decode_image`.
            allow_pickle: Whether to load pkl and pth fields, and arrays of objects. That runs code from the file.
            max_field_bytes: The most that an npz field may unpack to.
        """
        limit = integer("decode", "max_field_bytes", max_field_bytes, 1)
        return self._then(Decode(self.node, bool(images), bool(allow_pickle), limit))
