"""Imports a job's function, and calls its module's `setup`."""

from __future__ import annotations

import os
import sys

from .programs import CannotStartError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


def load(name: str, setup_value: Any) -> Callable[[Any], Any]:
    module_name, _, attributes = name.partition(":")
    try:
        __import__(module_name)
        function: Any = sys.modules[module_name]
        setup = getattr(function, "setup", None)
        for attribute in attributes.split("."):
            function = getattr(function, attribute)
        if not callable(function):
            raise TypeError(f"{name} is not callable")
        if setup_value is not None:
            if not callable(setup) or not _takes(setup, setup_value):
                raise TypeError(f"the job gives setup, but {module_name} defines no setup(value)")
            setup(setup_value)
        elif callable(setup) and setup is not function:
            _set_up_without_value(setup, module_name)
    except BaseException as error:
        sys.excepthook(type(error), error, error.__traceback__)
        raise CannotStartError(summary(error)[:300] + _place(error)) from None
    return function  # type: ignore[no-any-return]


def summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"[:2000]


def _set_up_without_value(setup: Callable[..., object], module_name: str) -> None:
    """One that needs several arguments is unrelated. So is one that takes none and was only imported."""
    if not _takes(setup):
        if _takes(setup, None):
            setup(None)
    elif _takes(setup, None) or getattr(setup, "__module__", None) == module_name:
        setup()


def _takes(function: Callable[..., object], *arguments: object) -> bool:
    import inspect

    try:
        inspect.signature(function).bind(*arguments)
    except TypeError:
        return False
    except ValueError:
        # Compiled code may have no signature to read.
        return len(arguments) == 1
    return True


def _place(error: BaseException) -> str:
    """The last line of the user's module that ran. Frames below it are a library's, or the importer's."""
    import traceback

    every = traceback.extract_tb(error.__traceback__)
    frames = [each for each in every if "<" not in each.filename and each.filename != __file__]
    own = [each for each in frames if each.filename == frames[0].filename]
    return f" ({os.path.basename(own[-1].filename)}:{own[-1].lineno} in {own[-1].name})" if own else ""
