"""Turns the one buffer that a batch crossed in into ordinary tensors, on the device."""

import threading
from collections.abc import Sequence

import torch

from torch_poc.runtime.staging import ALIGNMENT, Leaf, aligned

_FUSED = {torch.bool, torch.uint8, torch.int8, torch.short, torch.int, torch.long}
_FUSED |= {torch.half, torch.bfloat16, torch.float, torch.double}
# Making a view costs a third of all that a small leaf costs. So many small leaves pass through a buffer whose
# views are kept from batch to batch.
_MANY_LEAVES, _SMALL_BYTES = 16, 8 << 20


class Landing:
    """For batches of one layout, which span the bytes from `start` to `stop` of their slot.

    Views of one buffer would break `torch.save`, share a version counter, and let a kept label keep its images.
    So only a leaf that nearly fills the buffer stays in it, and the others are copied out.
    """

    def __init__(self, leaves: Sequence[Leaf]) -> None:
        self.leaves = leaves
        self.start = min([leaf.offset for leaf in leaves]) // ALIGNMENT * ALIGNMENT
        self.stop = aligned(max([leaf.offset + max(leaf.nbytes, 1) for leaf in leaves]))
        size = self.stop - self.start
        most = size - max(size // 8, ALIGNMENT)
        self._stays = next((i for i, leaf in enumerate(leaves) if leaf.nbytes > most), None)
        self._groups: dict[torch.dtype, list[int]] = {}
        for i, leaf in enumerate(leaves):
            if i != self._stays:
                self._groups.setdefault(leaf.dtype, []).append(i)
        self._keeps = self._stays is None and len(leaves) >= _MANY_LEAVES and size <= _SMALL_BYTES
        self._kept: tuple[object, torch.Tensor, list[torch.Tensor]] | None = None
        self._lock = threading.Lock()
        """The threads of a parallel map share one stream, and so the kept buffer."""

    def _views(self, flat: torch.Tensor, stream: object) -> list[torch.Tensor]:
        user = stream, torch.is_inference_mode_enabled()
        if self._kept is not None and self._kept[0] == user:
            self._kept[1].copy_(flat)
            return self._kept[2]
        flat = flat.clone() if self._keeps else flat
        typed = {dtype: flat.view(dtype) for dtype in {leaf.dtype for leaf in self.leaves}}
        views = [
            typed[dtype].as_strided(shape, stride, (offset - self.start) // dtype.itemsize)
            for offset, _, dtype, shape, stride in self.leaves
        ]
        self._kept = (user, flat, views) if self._keeps else None
        return views

    def separate(self, flat: torch.Tensor, stream: object) -> list[torch.Tensor]:
        """A tensor for each leaf in `flat`, made on `stream`, which is the current one."""
        with self._lock:
            return self._copied_out(self._views(flat, stream))

    def _copied_out(self, views: list[torch.Tensor]) -> list[torch.Tensor]:
        tensors = [view if i == self._stays else torch.empty_like(view) for i, view in enumerate(views)]
        for dtype, members in self._groups.items():
            if len(members) > 1 and dtype in _FUSED:
                torch._foreach_copy_([tensors[i] for i in members], [views[i] for i in members])
            else:
                for i in members:
                    tensors[i].copy_(views[i])
        return tensors
