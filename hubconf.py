"""Entry points for `torch.hub.load`. They use the installed torch_poc, or else build this checkout's."""

import importlib
import importlib.util
import subprocess
import sys
from pathlib import Path

dependencies = ["torch", "numpy"]

_HERE = Path(__file__).resolve().parent
_INSTALLED = _HERE / "build" / "hub"


def _package():
    # torch.hub puts this checkout first on the path, where its unbuilt sources would hide an installed package.
    path = sys.path[:]
    sys.path[:] = [entry for entry in path if Path(entry).resolve() != _HERE]
    try:
        if importlib.util.find_spec("torch_poc") is None:
            path.append(str(_build()))  # For good: spawned workers import the package too.
            sys.path.append(path[-1])
            importlib.invalidate_caches()
        return importlib.import_module("torch_poc")
    finally:
        sys.path[:] = path


def _build():
    """Install this checkout into a folder of its own, once. That takes a C++ compiler and some seconds."""
    if not (_INSTALLED / "torch_poc").exists():
        missing = ["cloudpickle"] * (importlib.util.find_spec("cloudpickle") is None)
        command = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", str(_INSTALLED)]
        subprocess.run([*command, str(_HERE), *missing], check=True)
    return _INSTALLED


def token_pipeline(pattern, length=2048, batch_size=32, *, dtype=None, shuffle=10_000, seed=0, device="cpu"):
    """Batches of token windows from the shards that match `pattern`, interleaved and shuffled, on `device`."""
    tp = _package()
    shards = tp.list_files(pattern).shuffle(seed=seed)
    windows = shards.interleave(lambda path: tp.read_tokens(path, length, dtype), cycle_length=8, block_length=4)
    return windows.shuffle(shuffle, seed=seed).batch(batch_size).to(device)


def poc_pipeline(count=8, batch_size=4, process_on="cpu", output_device="cpu"):
    """Batches of `range(count)`, each marked by the kernel of `process_on`: 666 on the CPU, 777 on a GPU."""
    return _package().range(count).batch(batch_size).poc("cpu", output_device, process_on)


def package():
    """The torch_poc module itself, to build any other pipeline with."""
    return _package()
