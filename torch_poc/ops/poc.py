"""poc: proves where data is and where code ran. It is also the worked example of a native step."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from torch_poc import native
from torch_poc.core import tree
from torch_poc.core.block import Indices
from torch_poc.core.context import Context
from torch_poc.core.cursor import Cursor, State
from torch_poc.core.selection import Selection
from torch_poc.native import poc as kernel
from torch_poc.ops.elementwise import Elementwise
from torch_poc.runtime import devices


@dataclass(frozen=True, eq=False, repr=False)
class Poc(Elementwise):
    name = "poc"
    neutral = True
    input_device: torch.device
    output_device: torch.device
    process_on: torch.device
    fail_on_device_mismatch: bool = True

    def __post_init__(self) -> None:
        if self.process_on.type not in ("cpu", "cuda"):
            raise ValueError(f"poc: there is no kernel for {self.process_on}; process_on is the CPU or a GPU.")

    @property
    def device(self) -> torch.device:
        return self.output_device

    @property
    def uses_gpu(self) -> bool:
        return "cuda" in (self.input_device.type, self.output_device.type, self.process_on.type)

    def spec(self) -> Any:
        return self.input.spec() if self.output_spec is None else self.output_spec

    def select(self, ctx: Context, state: State, selection: Selection) -> Cursor:
        if self.process_on.type == "cuda":
            native.cuda_library()
        if not self._lazy:
            for device in (self.process_on, self.output_device):
                devices.usable("poc", device)
        return super().select(ctx, state, selection)

    def calls(self, items: list[Any], positions: Indices, seed: int) -> Iterator[Any]:
        return map(self._process, items)

    def _process(self, element: Any) -> Any:
        first: list[torch.Tensor] = []

        def place(value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                self._check_device(value.device)
                if not first:
                    first.append(value := self._marked(value))
            return devices.move(value, self.output_device)

        result = devices.map_movable(place, element, arrays=True)
        if not first:  # Plain numbers, as from `range`, count as tensors only where there is no other.
            result = devices.map_movable(place, tree.map_leaves(_number_as_tensor, element))
        if not first:
            raise TypeError(f"poc: the element, a {type(element).__name__}, holds no tensor to mark.")
        return result

    def _check_device(self, found: torch.device) -> None:
        wanted = self.input_device
        if self.fail_on_device_mismatch and (found.type != wanted.type or wanted.index not in (None, found.index)):
            raise ValueError(
                f"poc: input_device is {wanted}, but the input is on {found}. Move it there with .to(device), "
                "or pass fail_on_device_mismatch=False."
            )

    def _marked(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.numel() == 0:
            raise ValueError(
                f"poc: the first tensor is empty (shape {tuple(tensor.shape)}), so it has no value to mark."
            )
        if tensor.dtype not in kernel.DTYPES or tensor.layout is not torch.strided:
            raise TypeError(
                f"poc: the first tensor, of {tensor.dtype} and {tensor.layout}, cannot hold "
                f"{777 if self.process_on.type == 'cuda' else 666} exactly. Put first a dense tensor of half, float, "
                "double, or integers of 16 bits or more."
            )
        moved: torch.Tensor = devices.move(tensor.detach(), self.process_on)
        own = moved.clone() if moved.device == tensor.device else moved  # The source's data must not change.
        kernel.mark(own)
        return own


def _number_as_tensor(leaf: Any) -> Any:
    numbers = leaf if isinstance(leaf, list) else [leaf]
    if not all(isinstance(number, int | float) for number in numbers):
        return leaf
    return torch.tensor(leaf, dtype=torch.float64 if any(isinstance(n, float) for n in numbers) else None)
