"""Dataset's methods that say when and where steps run, and hand a pipeline to other libraries."""

from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

from torch_poc.core import spec
from torch_poc.core.errors import integer
from torch_poc.core.node import AUTOTUNE
from torch_poc.dataset.base import Base
from torch_poc.iterator.pipe import DatasetPipe
from torch_poc.ops.poc import Poc
from torch_poc.ops.prefetch import Prefetch
from torch_poc.ops.to import To
from torch_poc.runtime import devices
from torch_poc.runtime.devices import DeviceLike

if TYPE_CHECKING:
    from torch_poc.dataset import Dataset
    from torch_poc.iterator.node import DatasetNode


class Running(Base):
    def prefetch(self, buffer_size: int = AUTOTUNE) -> "Dataset[Any]":
        """Run the steps so far on a thread, up to `buffer_size` elements ahead. Checkpoints stay exact."""
        node = self.node.input if isinstance(self.node, Prefetch) else self.node
        return self._then(Prefetch(node, integer("prefetch", "buffer_size", buffer_size, AUTOTUNE)))

    def to(self, device: DeviceLike, keep_on_host: Iterable[str | int] | str = ()) -> "Dataset[Any]":
        """Put each element's tensors and arrays, and objects with a `.to()` of their own, on `device`.

        On the way to a GPU, a thread writes each batch straight into page-locked memory and copies it across
        once, while the step before computes. Use it on the stream that is current when you receive it.

        Args:
            keep_on_host: Small fields to leave on the host, such as lengths, so that reading them does not wait
                for the GPU. Each is a key, a field's name, a tuple's index, or a path such as "meta.length".
        """
        target, node = devices.parse("to", device), self.node
        kept = tuple(map(str, [keep_on_host] if isinstance(keep_on_host, str | int) else keep_on_host or ())) or None
        if isinstance(node, Prefetch):
            return self._then(replace(node, input=To(node.input, target, kept)))
        step = To(node, target, kept)
        return self._then(Prefetch(step) if target.type == "cuda" else step)

    def poc(
        self,
        input_device: DeviceLike,
        output_device: DeviceLike,
        process_on: DeviceLike,
        output_spec: Any = None,
        fail_on_device_mismatch: bool = True,
    ) -> "Dataset[Any]":
        """Prove where data is and where code runs, by marking the first value of each element's first tensor.

        A C++ kernel writes 666 if `process_on` is the CPU, and a CUDA kernel 777 if it is a GPU, into a copy.
        The whole element then goes to `output_device`.

        Args:
            output_spec: The results' `tp.Spec`s, which each is checked against.
            fail_on_device_mismatch: Whether input that is not on `input_device` is an error, or is moved.

        Example:
            >>> list(tp.range(4).batch(2).poc("cpu", "cpu", "cpu"))
            [tensor([666,   1]), tensor([666,   3])]
        """
        source, target, where = (devices.parse("poc", d) for d in (input_device, output_device, process_on))
        output_spec = spec.declared("poc", output_spec)
        return self._then(Poc(self.node, source, target, where, fail_on_device_mismatch, output_spec=output_spec))

    def as_datapipe(self) -> DatasetPipe:
        """This dataset as an `IterDataPipe`, which chains with torch's own. Each pass is the next epoch.

        In a DataLoader each element comes once, whether or not a `sharding_filter` follows.
        """
        return DatasetPipe(cast("Dataset[Any]", self))

    def as_node(self) -> "DatasetNode":
        """This dataset as a source for `torchdata.nodes`, whose state is the pipeline's checkpoint."""
        from torch_poc.iterator.node import DatasetNode  # So that only its users import torchdata.

        return DatasetNode(cast("Dataset[Any]", self))
