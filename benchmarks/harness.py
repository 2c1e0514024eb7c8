"""Times jobs beside their peers, in one run, and prints the ratios."""

import os
import platform
import statistics
import time
from collections.abc import Callable, Iterable
from typing import Any

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")


def drain(iterable: Iterable[Any]) -> None:
    for _ in iterable:
        pass


def rate(count: int, run: Callable[[], Any], repeats: int = 3) -> float:
    """Items a second: the median of `repeats` runs of `count` items, after one to warm up."""
    run()
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return count / statistics.median(times)


def show(number: float) -> str:
    for unit, size in (("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if number >= size:
            return f"{number / size:.3g} {unit}/s"
    return f"{number:.3g}/s"


def report(job: str, ours: float, peers: dict[str, float]) -> float:
    """Print a row of a Markdown table, and return the ratio to the fastest peer."""
    ratio = ours / max(peers.values())
    others = "; ".join(f"{name} {show(value)}" for name, value in sorted(peers.items(), key=lambda p: -p[1]))
    print(f"| {job} | {show(ours)} | {others} | {ratio:.{1 if ratio >= 2 else 2}f}x |", flush=True)
    return ratio


def header() -> None:
    import torch

    with open("/proc/cpuinfo") as file:
        cpu = next((line.split(":")[1].strip() for line in file if "model name" in line), platform.machine())
    gpu = f", {torch.cuda.get_device_name()}" if torch.cuda.is_available() else ""
    cores = len(os.sched_getaffinity(0))
    print(f"{cpu}, {cores} cores{gpu}; Python {platform.python_version()}, torch {torch.__version__}\n")
    print("| Job | torch_poc | Peers | Ratio |\n|---|---|---|---|")
