"""Turns a Python callable into the job fields that let a member import it."""

import os
import site
import sys
import sysconfig
from collections.abc import Callable
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any

from meshd_protocol.errors import invalid


def locate(function: Callable[..., Any]) -> tuple[str, Path | None]:
    """Its `module:callable` name, and the folder to import it from unless it is installed."""
    module = sys.modules.get(getattr(function, "__module__", None) or "")
    name = getattr(function, "__qualname__", None) or getattr(function, "__name__", "")
    found: Any = reduce(lambda holder, part: getattr(holder, part, None), name.split("."), module)
    if module is None or found != function:
        raise invalid(f"members cannot import {function!r}; pass a function from the top level of a module")
    file = getattr(module, "__file__", None)
    if module.__name__ == "__main__" and not (file and file.endswith(".py")):
        raise invalid(f"members cannot import {name} from an interactive session; move it to a module")
    _refuse_recursion(module)
    module_name = module.__spec__.name if module.__spec__ else Path(file or module.__name__).stem
    if file is None:
        return f"{module_name}:{name}", None
    path = Path(os.path.abspath(file))
    root = path.parents[module_name.count(".") + (path.stem == "__init__")]
    installed = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())
    return f"{module_name}:{name}", None if any(map(root.is_relative_to, installed)) else root


def _refuse_recursion(module: ModuleType) -> None:
    """A runner that imports an unguarded script would submit the job again, and so on without end."""
    if "MESHD_JOB" in os.environ and getattr(module.__spec__, "_initializing", False):
        raise invalid(
            f"{module.__name__} submits a job as it is imported; put that under `if __name__ == '__main__':`"
        )
