"""Keeps a named program the member's own when it runs in a folder that the submitter chose or filled.

In `["python", "render.py"]` the member means its own script, even if the job sends one of that name.
"""

import os
import re
from collections.abc import Mapping, Sequence
from itertools import pairwise

_PYTHON = re.compile(r"(python|pypy)[0-9.]*")


def anchored(argv: Sequence[str], homes: Sequence[str]) -> list[str]:
    """Makes each argument absolute that names a file in one of the homes."""
    return [argv[0], *(_anchored(argument, homes) for argument in argv[1:])]


def import_variables(argv: Sequence[str], homes: Sequence[str], env: Mapping[str, str]) -> dict[str, str]:
    """With `-m` or `-c`, Python would import from the working directory before any other."""
    if not _imports_from_cwd(argv):
        return {}
    path = dict.fromkeys(filter(None, (*homes, env.get("PYTHONPATH"))))
    return {"PYTHONSAFEPATH": "1", "PYTHONPATH": os.pathsep.join(path)}


def _anchored(argument: str, homes: Sequence[str]) -> str:
    option, equals, value = argument.partition("=") if argument.startswith("-") else ("", "", argument)
    if not value or "{" in value or value in (".", "./"):
        return argument
    for path in (os.path.join(home, value) for home in homes):
        # A bare word is more likely a subcommand, as in `cargo build`, than the folder of that name.
        if os.path.isfile(path) or ("/" in value and os.path.isdir(path)):
            return option + equals + path
    return argument


def _imports_from_cwd(argv: Sequence[str]) -> bool:
    python = next(
        (at for at, each in enumerate(argv) if _PYTHON.fullmatch(os.path.basename(each))), len(argv)
    )
    for earlier, argument in pairwise(argv[python:]):
        if re.match(r"-[bBdEiIOPqsSuvx]*[mc]", argument):
            return True
        if not argument.startswith("-") and earlier not in ("-W", "-X"):
            # A script. The options after it are its own.
            break
    return False
