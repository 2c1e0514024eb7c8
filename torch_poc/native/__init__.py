"""Loads the byte kernels of `csrc/`: the C++ ones at import, the CUDA ones at their first use."""

import ctypes
import functools
from pathlib import Path
from typing import Any

import torch

_HERE = Path(__file__).parent
_CPU_LIBRARY = _HERE / "_cpu.abi3.so"
_CUDA_LIBRARY = _HERE / "_cuda.abi3.so"

ops: Any = torch.ops.torch_poc

# Registering the namespace twice, from a second copy of the package, would abort the process.
if not hasattr(ops, "poc"):
    if not _CPU_LIBRARY.exists():
        raise ImportError(
            f"torch_poc's C++ kernels are not built in {_HERE}. Run `pip install .` in the checkout and import "
            "the package from another directory, or `pip install -e .` to work in the checkout."
        )
    torch.ops.load_library(str(_CPU_LIBRARY))


def has_cuda_kernels() -> bool:
    return _CUDA_LIBRARY.exists()


@functools.cache
def cuda_library() -> ctypes.CDLL:
    if not has_cuda_kernels():
        raise RuntimeError(
            "this step needs torch_poc's CUDA kernels, but the package was built without nvcc. Install the CUDA "
            "toolkit, put nvcc on PATH, and run `pip install --force-reinstall --no-deps .` in the checkout."
        )
    library = ctypes.CDLL(str(_CUDA_LIBRARY))
    library.tp_error_text.restype = ctypes.c_char_p
    return library


def launch(kernel: str, device: torch.device, *arguments: Any) -> None:
    """Queue a CUDA kernel on the current stream of `device`. Tensors are passed as pointers."""
    library = cuda_library()
    raw = [ctypes.c_void_p(a.data_ptr()) if isinstance(a, torch.Tensor) else a for a in arguments]
    with torch.cuda.device(device):
        error = getattr(library, kernel)(ctypes.c_void_p(torch.cuda.current_stream().cuda_stream), *raw)
    if error:
        raise RuntimeError(f"CUDA error in {kernel}: {library.tp_error_text(error).decode()}")
