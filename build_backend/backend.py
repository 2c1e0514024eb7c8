"""setuptools' PEP 517 backend, building against the torch that is already installed.

An isolated build would otherwise download a second torch, several gigabytes of it.
"""

import importlib.util
import sys
import sysconfig
from typing import Any

from setuptools.build_meta import (
    build_editable,
    build_sdist,
    build_wheel,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_editable",
    "prepare_metadata_for_build_wheel",
]

# Isolation only hides the environment's packages from sys.path; sysconfig still knows where they are.
sys.path.append(sysconfig.get_path("platlib"))


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:
    return [] if importlib.util.find_spec("torch") else ["torch>=2.10", "numpy"]


get_requires_for_build_editable = get_requires_for_build_wheel
