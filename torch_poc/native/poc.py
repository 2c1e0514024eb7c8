"""The poc kernels."""

import torch

from torch_poc.native import launch, ops

# The dtypes that hold both marks exactly, by their MarkType in csrc/mark.h.
DTYPES = {
    torch.int16: 0,
    torch.uint16: 0,
    torch.int32: 1,
    torch.uint32: 1,
    torch.int64: 2,
    torch.uint64: 2,
    torch.float16: 3,
    torch.float32: 4,
    torch.float64: 5,
}


def mark(tensor: torch.Tensor) -> None:
    """Write 666 (on the CPU) or 777 (on a GPU) into the first value of `tensor`."""
    if tensor.is_cuda:
        launch("tp_poc", tensor.device, tensor, DTYPES[tensor.dtype])
    else:
        ops.poc.default(tensor, DTYPES[tensor.dtype])
