"""Decides which Python environment a job names: the caller's own, or one from a list of requirements."""

import json
import os
import re
import subprocess
import sys
import tomllib
from collections.abc import Iterator, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

from meshd.base.system_files import read_limited
from meshd.runner import installed
from meshd_protocol.errors import invalid

_PYTHON = re.compile(r"python[0-9.]*")
_SCRIPT_HEADER = re.compile(r"(?m)^# /// script\s*$\n((?:^#(?: .*)?\r?\n)+?)^# ///\s*$")
_INCLUDE = re.compile(r"(?:-r|--requirement)[ =]*(.+)")
_LOCAL = re.compile(r"(-e|--editable|-c|--constraint)\b|[./~]")
_LOCK = "uv.lock"


def with_python_environment(fields: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """Fills in `environment`. Also returns the folders of the packages that have to travel with the job.

    As given, `environment` may be False for none, or "active" for the shell's in place of this process's.
    """
    fields, choice = dict(fields), fields.get("environment", True)
    if isinstance(fields.get("requirements"), str | os.PathLike):
        fields["requirements"] = read_requirements(Path(fields["requirements"]))
    if isinstance(choice, Mapping):
        return fields, {}
    fields.pop("environment", None)
    command = fields.get("command")
    if fields.get("shell") and isinstance(command, list | tuple):
        command = " ".join(map(str, command)).split()
    is_python = isinstance(command, list | tuple) and bool(command) and _PYTHON.fullmatch(str(command[0]))
    if choice is False or "python" in fields or not (is_python or "function" in fields):
        return fields, {}
    python = sys.executable if choice is True and "function" in fields else _active_python()
    if is_python and "requirements" not in fields:
        if (header := _header_of(command or (), fields.get("cwd"))) is not None:
            version = (
                {"environment": {"version": header["requires-python"]}} if "requires-python" in header else {}
            )
            return fields | version | {"requirements": header.get("dependencies", [])}, {}
        if python is None and "cwd" not in fields and os.path.isfile(_LOCK):
            fields["requirements"] = read_requirements(Path(_LOCK))
    if python is None:
        return fields, {}
    described = dict(_describe_own(installed.digest()) if python == sys.executable else _describe(python))
    local = described.pop("local")
    if "requirements" in fields:
        return fields | {"environment": {"version": described["version"]}}, {}
    return fields | {"environment": described}, local


def _active_python() -> str | None:
    """The interpreter of the shell's virtual or conda environment. conda's base does not count."""
    prefix = os.environ.get("VIRTUAL_ENV")
    if not prefix and os.environ.get("CONDA_DEFAULT_ENV", "base") != "base":
        prefix = os.environ.get("CONDA_PREFIX")
    if prefix == sys.prefix:
        return sys.executable
    return python if prefix and os.path.exists(python := os.path.join(prefix, "bin", "python")) else None


@lru_cache(maxsize=1)
def _describe_own(_digest: str) -> dict[str, Any]:
    return installed.describe()


def _describe(python: str) -> dict[str, Any]:
    done = subprocess.run(
        [python, installed.__file__], capture_output=True, text=True, stdin=subprocess.DEVNULL
    )
    if done.returncode:
        why = done.stderr.strip().rpartition("\n")[2]
        raise invalid(f"{python} cannot list its packages ({why}); deactivate it, or give --no-environment")
    return dict(json.loads(done.stdout.splitlines()[-1]))


def _header_of(command: list[Any] | tuple[Any, ...], cwd: Any) -> dict[str, Any] | None:
    """The PEP 723 header of the script that a `python` command runs."""
    script = next((str(each) for each in command[1:] if not str(each).startswith("-")), "")
    if not script.endswith(".py") or not (path := Path(cwd or "", script)).is_file():
        return None
    if not (found := _SCRIPT_HEADER.search(path.read_text("utf-8-sig", errors="replace"))):
        return None
    try:
        return tomllib.loads("\n".join(line[2:] for line in found[1].splitlines()))
    except ValueError as error:
        raise invalid(f"{script}: its `/// script` header is not valid TOML: {error}") from None


def read_requirements(path: Path) -> list[str]:
    """The lines of a requirements file with those that it includes, or the packages of a `uv.lock`."""
    return list(_requirements_in(path, ()))


def _requirements_in(path: Path, above: tuple[Path, ...]) -> Iterator[str]:
    if path.resolve() in above:
        raise invalid(f"{path} includes itself")
    try:
        if path.name == _LOCK:
            text = _exported(path)
        else:
            # PowerShell saves the output of `pip freeze` as UTF-16.
            with path.open(encoding=json.detect_encoding(path.read_bytes()[:4])) as file:
                text = read_limited(file, path)
    except (OSError, UnicodeError) as error:
        raise invalid(f"{path}: {getattr(error, 'strerror', None) or 'it is not text'}") from None
    for line in text.replace("\\\n", " ").splitlines():
        if not (line := re.sub(r"(^|\s)#.*", "", line).strip()):
            continue
        if included := _INCLUDE.fullmatch(line):
            yield from _requirements_in(path.parent / included[1], (*above, path.resolve()))
        elif _LOCAL.match(line):
            raise invalid(f"{path}: members cannot install {line[:80]!r} from your disk; ship it with --send")
        else:
            yield line


def _exported(lock: Path) -> str:
    from uv import find_uv_bin

    options = "--frozen", "--no-hashes", "--no-emit-workspace", "--quiet", "--project", str(lock.parent)
    done = subprocess.run([find_uv_bin(), "export", *options], capture_output=True, text=True)
    if done.returncode:
        raise invalid(f"{lock}: {' '.join(done.stderr.split())}")
    return done.stdout
