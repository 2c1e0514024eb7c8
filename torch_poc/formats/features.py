"""The features of a `tf.train.Example`: how they are asked for, how their values look, and how they are encoded."""

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate, chain
from typing import Any, NamedTuple

import numpy as np
import torch

from torch_poc.core.ragged import Ragged
from torch_poc.core.spec import Spec

# csrc/example.h has the same numbers.
BYTES, FLOAT, INT64 = 1, 2, 3
FIXED, VARIABLE, FIXED_STEPS, VARIABLE_STEPS = range(4)

DTYPES: dict[str, Any] = {"bytes": bytes, "float32": torch.float32, "int64": torch.int64, "str": str}
KINDS = {"bytes": BYTES, "str": BYTES, "float32": FLOAT, "int64": INT64}
KIND_NAMES = {BYTES: "bytes", FLOAT: "float32", INT64: "int64"}


class Row(torch.Tensor):
    """A tensor whose length varies by element, so that `batch` makes a `Ragged`. Operations give plain tensors."""

    __torch_function__ = torch.nn.Parameter.__torch_function__

    @staticmethod
    def _collate(rows: Sequence[Any]) -> Ragged:
        return Ragged.from_rows(rows)

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.clone().as_subclass(Row)


class RowList(list[Any]):
    """The same for strings, and for steps of unequal lengths."""

    @staticmethod
    def _collate(rows: Sequence[Any]) -> Ragged:
        return Ragged(list(chain.from_iterable(rows)), torch.tensor([0, *accumulate(map(len, rows))][:-1]))


class _RowSpec(Spec):
    def stacked(self, count: int | None) -> Any:
        return Ragged(Spec(self.shape, self.dtype), Spec((count,), torch.int64))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Spec) and (self.shape, self.dtype) == (other.shape, other.dtype)

    __hash__ = Spec.__hash__


class Feature(NamedTuple):
    key: str
    dtype: str
    form: int
    shape: tuple[int, ...]
    """The dimensions that are fixed."""
    fallback: bytes
    """The encoded map entry that stands in for a missing one; empty if it may not be missing."""

    @classmethod
    def of(cls, key: Any, spec: Any, is_list: bool, defaults: Mapping[str, Any]) -> "Feature":
        where = f"parse_example: feature {key!r}"
        if not isinstance(key, str) or not isinstance(spec, Spec):
            raise TypeError(f"{where}: a spec maps names to tp.Spec(shape, dtype), but this one is {spec!r}.")
        dtype = next((name for name, known in DTYPES.items() if known == spec.dtype), None)
        if dtype is None:
            raise TypeError(f"{where}: an Example holds torch.int64, torch.float32, bytes or str, not {spec.dtype}.")
        dims = spec.shape or ()
        loose = dims.count(None)
        shape = tuple(size for size in dims[loose:] if size is not None and size > 0)
        if spec.shape is None or len(shape) + loose != len(dims) or loose - is_list not in (0, 1):
            rule = "starts with None for its steps, and then may" if is_list else "may"
            raise ValueError(f"{where}: a shape {rule} have None first and positive sizes after, unlike {spec.shape}.")
        feature = cls(key, dtype, loose + is_list, shape, b"")
        if key in defaults:
            return feature._replace(fallback=feature._encoded(defaults[key]))
        return feature._replace(fallback=feature._encoded([]) if feature.form in (VARIABLE, VARIABLE_STEPS) else b"")

    @property
    def unit(self) -> int:
        return math.prod(self.shape)

    @property
    def dims(self) -> tuple[int | None, ...]:
        return (None,) * (0, 1, 1, 2)[self.form] + self.shape

    def spec(self) -> Spec:
        return (Spec if self.form == FIXED else _RowSpec)(self.dims, DTYPES[self.dtype])

    def _encoded(self, default: Any) -> bytes:
        if self.form >= FIXED_STEPS:
            return _field(2, b"".join(_field(1, self._step(step)) for step in default))
        return _field(2, self._step(default))

    def _step(self, value: Any) -> bytes:
        where = f"parse_example: the default of {self.key!r}"
        kind, values = _flattened(value, where)
        if len(values) and kind != KINDS[self.dtype] and (kind, self.dtype) != (INT64, "float32"):
            raise TypeError(f"{where} must be {self.dtype}, not {value!r}.")
        if self.form in (FIXED, FIXED_STEPS) and len(values) == 1:
            values = list(values) * self.unit
        if len(values) != self.unit if self.form in (FIXED, FIXED_STEPS) else len(values) % self.unit:
            raise ValueError(f"{where} has {len(values)} values, which do not fit the shape {self.dims}.")
        return _feature(KINDS[self.dtype], values)


def _varint(number: int) -> bytes:
    out = bytearray()
    while number > 0x7F:
        out.append(number & 0x7F | 0x80)
        number >>= 7
    out.append(number)
    return bytes(out)


def _field(number: int, data: bytes) -> bytes:
    return bytes([number << 3 | 2]) + _varint(len(data)) + data


def _flattened(value: Any, where: str) -> tuple[int, Any]:
    """A value's kind and its flat values. An empty list has no kind: 0."""
    if isinstance(value, torch.Tensor):
        value = (value.float() if value.is_floating_point() else value).numpy(force=True)
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "bif":
        return FLOAT if value.dtype.kind == "f" else INT64, value.ravel()
    value = bytes(value) if isinstance(value, bytearray | memoryview) else value
    values = np.array(value, dtype=object).ravel().tolist()
    if not values:
        return INT64 if isinstance(value, np.ndarray) and value.dtype.kind == "u" else 0, []
    if all(isinstance(item, bytes | str) for item in values):
        return BYTES, [item.encode() if isinstance(item, str) else item for item in values]
    if all(isinstance(item, int | np.integer | np.bool_) for item in values):
        if not all(-(2**63) <= int(item) < 2**63 for item in values):
            raise OverflowError(f"{where} holds an integer that does not fit in int64.")
        return INT64, values
    if all(isinstance(item, int | float | np.integer | np.floating) for item in values):
        return FLOAT, values
    raise TypeError(f"{where} must be numbers, bytes or strings, alone or in an array, not {value!r:.80}.")


def _feature(kind: int, values: Any) -> bytes:
    if kind == BYTES:
        return _field(kind, b"".join([_field(1, item) for item in values]))
    if kind == FLOAT:
        return _field(kind, _field(1, np.asarray(values, "<f4").tobytes()))
    packed = b"".join(map(_varint, np.asarray(values, np.int64).view(np.uint64).tolist()))
    return _field(kind, _field(1, packed)) if kind else b""


def encode_example(features: Mapping[str, Any]) -> bytes:
    """A `tf.train.Example`. Arrays are flattened, and floats become float32."""
    entries = []
    for key, value in features.items():
        if not isinstance(key, str):
            raise TypeError(f"a feature's name is a string, not {key!r}.")
        feature = _feature(*_flattened(value, f"feature {key!r}"))
        entries.append(_field(1, _field(1, key.encode()) + _field(2, feature)))
    return _field(1, b"".join(entries))
