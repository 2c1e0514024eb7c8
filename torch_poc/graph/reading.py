"""The inverse of `writing`. Objects are made by their constructors alone, from the fields that those declare."""

import base64
import dataclasses
import functools
import io
import operator
import pickle
from pathlib import Path
from typing import Any

import numpy as np
import torch

from torch_poc.core import functions, plain
from torch_poc.core.node import Node
from torch_poc.dataset import Dataset
from torch_poc.graph import catalog
from torch_poc.graph.catalog import GraphError
from torch_poc.runtime import custom_devices

_UNPICKLING = {"allow_pickle": "it unpickles its elements", "filename": "it unpickles its cache file"}
"""The fields that make a step load pickles as it runs, which the graph may carry as data, or have written."""


class Reader:
    def __init__(self, trusted: bool) -> None:
        self.trusted = trusted
        self.nodes: dict[int, Node] = {}

    def pipeline(self, steps: list[Any]) -> Node:
        for place, step in enumerate(steps):
            try:
                named = step["class"]
                kind = catalog.class_named(named) if isinstance(named, str) else self._unpickled(*named["pickle"])
                if not catalog.is_step(kind):
                    raise GraphError(f"{kind.__name__} is no step")
                self.nodes[place] = self._constructed(kind, step["arguments"])
            except Exception as error:
                name = step.get("op") if isinstance(step, dict) else None
                why = error if isinstance(error, GraphError) else f"it cannot be rebuilt: {error!r}"
                raise GraphError(f"from_graph: {name} (step {place}): {why}.") from error
        return self.nodes[len(steps) - 1]

    def _constructed(self, kind: Any, saved: dict[str, Any]) -> Any:
        if unknown := saved.keys() - catalog.arguments(kind):
            raise GraphError(f"{kind.__name__} takes no {', '.join(sorted(unknown))} from a graph")
        arguments = self._named(saved)
        for field in dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ():
            if field.metadata.get("secret") and field.default is field.default_factory:  # Both are missing.
                arguments[field.name] = None
            elif field.type is int and field.name in arguments:
                operator.index(arguments[field.name])
            elif field.type is Node and not isinstance(arguments.get(field.name), Node):
                raise GraphError(f"its {field.name} is no step")
        for name, what in _UNPICKLING.items():
            if arguments.get(name) not in (None, False) and not self.trusted:
                raise GraphError(f"{what}, which could run any code. Pass trusted=True if you trust the graph's author")
        return kind(**arguments)

    def _named(self, saved: dict[str, Any]) -> dict[str, Any]:
        return {name: self.value(value) for name, value in saved.items()}

    def value(self, saved: Any) -> Any:
        if isinstance(saved, list):
            return [self.value(item) for item in saved] if {list, dict} & set(map(type, saved)) else saved
        if not isinstance(saved, dict):
            return saved
        ((tag, body),) = saved.items()
        match tag, body:
            case (("tuple" | "set" | "frozenset" | "dict"), list()):
                return _CONTAINERS[tag](self.value(body))
            case "str", str():
                return body
            case (("bytes" | "bytearray"), text):
                return _CONTAINERS[tag](_data(text))
            case (("range" | "complex"), [*numbers]):
                return _CONTAINERS[tag](*numbers)
            case "path", text:
                return Path(text)
            case "dtype", name:
                return catalog.DTYPES[name]
            case "device", str(name):
                return _device(name)
            case "step", place:
                return self.nodes[place]
            case "dataset", place:
                return Dataset(self.nodes[place])
            case "value", [name, fields]:
                return self._constructed(catalog.class_named(name), fields)
            case "tensor", [dtype, shape, device, requires_grad, text]:
                return _tensor(catalog.DTYPES[dtype], _data(text), shape, device).requires_grad_(requires_grad)
            case "numpy dtype", description:
                return np.lib.format.descr_to_dtype(self.value(description))
            case "scalar", array:
                return self.value(array)[()]
            case "objects", [shape, list(items)]:
                return np.fromiter(self.value(items), object).reshape(shape)
            case "array", [dtype, shape, text]:  # frombuffer refuses a dtype that holds pointers.
                return np.frombuffer(bytearray(_data(text)), self.value(dtype)).reshape(shape)
            case "function", name:
                return _function(name)
            case "partial", [fn, list(arguments), dict(keywords)] if "storage_options" not in keywords:
                return functools.partial(self.value(fn), *self.value(arguments), **self._named(keywords))
            case "type", name:
                return catalog.LEAF_TYPES[name]
            case "reader", name:
                return catalog.readers()[name]
            case "pickle", [name, text]:
                return self._unpickled(name, text)
        raise GraphError(f"it holds a damaged value, or one of the unknown kind {tag!r}")

    def _unpickled(self, name: str, text: str) -> Any:
        if not self.trusted:
            raise GraphError(
                f"{name} is pickled in the graph, and loading it could run any code. Pass trusted=True if you trust "
                "its author, or have functions named with tp.register_function before the graph is written"
            )
        unpickler = _Unpickler(io.BytesIO(_data(text)))
        unpickler.reader = self
        return unpickler.load()


class _Unpickler(pickle.Unpickler):
    reader: Reader

    def persistent_load(self, saved: Any) -> Any:
        return self.reader.value(saved)


_CONTAINERS: dict[str, Any] = {
    kind.__name__: kind for kind in (tuple, set, frozenset, dict, bytes, bytearray, range, complex)
}


def _data(text: str) -> bytes:
    return base64.b64decode(text, validate=True)


def _function(name: str) -> Any:
    if name not in functions.by_name:
        raise GraphError(f"no function is registered as {name!r}. Call tp.register_function({name!r}, fn) first")
    return functions.by_name[name].fn


def _device(name: str) -> Any:
    try:
        return custom_devices.by_name.get(name) or torch.device(name)
    except RuntimeError:
        raise GraphError(f"there is no device {name!r}. Call tp.register_device first") from None


def _tensor(dtype: torch.dtype, data: bytes, shape: list[int], device: str) -> torch.Tensor:
    if torch.device(device).type not in ("cpu", "cuda") or str(dtype).startswith("torch.q"):
        raise GraphError(f"a graph holds no tensor of {dtype} on {device}")
    return plain.tensor_of(data, dtype, shape).to(device)
