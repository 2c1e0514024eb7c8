"""Builds the C++ kernels always, and the CUDA kernels wherever nvcc is."""

import os
import shutil
import subprocess
import sys
from glob import glob
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

CPP = "torch_poc.native._cpu"
CUDA = "torch_poc.native._cuda"
# One binary for each of these serves its whole generation; later GPUs compile the last one's PTX.
ARCHITECTURES = ["75", "80", "90"]


def find_nvcc() -> str | None:
    if os.environ.get("TORCH_POC_CUDA") == "0":
        return None
    nvcc = shutil.which("nvcc") or shutil.which(Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin/nvcc"))
    if nvcc is None and os.environ.get("TORCH_POC_CUDA") == "1":
        sys.exit("TORCH_POC_CUDA=1 asks for the CUDA kernels, but nvcc is neither on PATH nor in CUDA_HOME.")
    return nvcc and str(nvcc)


class Build(build_ext):
    """Imports torch only when something is compiled, so that metadata and sdists need none."""

    def build_extension(self, ext: Extension) -> None:
        target = Path(self.get_ext_fullpath(ext.name)).absolute()
        target.parent.mkdir(parents=True, exist_ok=True)
        if ext.name == CUDA:
            self.build_cuda(ext, target)
        else:
            self.build_cpp(ext)

    def build_cpp(self, ext: Extension) -> None:
        from torch.utils.cpp_extension import CppExtension

        settings = CppExtension(ext.name, ext.sources, py_limited_api=True)
        ext.include_dirs, ext.library_dirs = settings.include_dirs, settings.library_dirs
        ext.libraries = ["torch_cpu"]
        ext.extra_compile_args = ["-std=c++17", "-O3", "-g0", "-DTORCH_TARGET_VERSION=0x020a000000000000"]
        super().build_extension(ext)

    def build_cuda(self, ext: Extension, target: Path) -> None:
        # Free of torch, with cudart linked in: it builds beside a CPU torch, and loads beside any CUDA one.
        codes = [f"-gencode=arch=compute_{a},code=sm_{a}" for a in ARCHITECTURES]
        codes.append(f"-gencode=arch=compute_{ARCHITECTURES[-1]},code=compute_{ARCHITECTURES[-1]}")
        flags = ["-std=c++17", "-O3", "-lineinfo", "-shared", "-Xcompiler=-fPIC", "-cudart=static"]
        newest = max(os.path.getmtime(path) for path in ext.sources + ext.depends)
        if self.force or not target.exists() or target.stat().st_mtime < newest:
            subprocess.run([find_nvcc(), *flags, *codes, *ext.sources, "-o", str(target)], check=True)


headers = sorted(glob("csrc/*.h"))
extensions = [Extension(CPP, sorted(glob("csrc/*.cpp")), depends=headers, py_limited_api=True)]
if find_nvcc():
    extensions.append(Extension(CUDA, sorted(glob("csrc/cuda/*.cu")), depends=headers, py_limited_api=True))

setup(ext_modules=extensions, cmdclass={"build_ext": Build}, options={"bdist_wheel": {"py_limited_api": "cp310"}})
