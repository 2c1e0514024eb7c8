"""Optional libraries, imported at their first use."""

import importlib
from typing import Any


def require(module: str, extra: str, purpose: str) -> Any:
    """Import `module`, which the package's `extra` installs. `purpose` completes "... needs it"."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ImportError(
            f"{purpose} needs {module}, which is not installed. Run `pip install '.[{extra}]'` in torch_poc's checkout."
        ) from error
