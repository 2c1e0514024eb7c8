"""Public names."""

from torch_poc.core.external import ExternalStateWarning
from torch_poc.core.functions import register_function
from torch_poc.graph import GraphError, from_graph, to_graph
from torch_poc.runtime.custom_devices import register_device
from torch_poc.runtime.handles import copy_to, resolve

__all__ = [
    "ExternalStateWarning",
    "GraphError",
    "copy_to",
    "from_graph",
    "register_device",
    "register_function",
    "resolve",
    "to_graph",
]
