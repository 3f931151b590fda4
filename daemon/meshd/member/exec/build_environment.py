"""Finds or builds a job's Python environment. The guard runs this file as a script, under the item's account.

`helpers.py` has its arguments. It uses only the standard library, so that it starts quickly.
"""

import fcntl
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

_READY = ".meshd-ready"
_WAYS_OUT = (
    "name its packages with --with or --requirements, or an interpreter that members have with --python"
)


class _NoEnvironmentError(Exception):
    pass


def _resolve(request: dict[str, Any]) -> str:
    if (own := request["python"]) and _output(own, request["installed"], "digest") == request["digest"]:
        return str(own)
    if obstacle := request["obstacle"]:
        raise _NoEnvironmentError(f"it lacks {own}, which cannot be copied since {obstacle}; {_WAYS_OUT}")
    cache = Path.home() / ".cache/meshd/environments"
    cache.mkdir(0o700, parents=True, exist_ok=True)
    os.environ["UV_CACHE_DIR"] = str(cache / "uv")
    folder = cache / request["key"]
    # One lock for the account: uv is quick, and a trim must not meet a build.
    with open(cache / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not ((folder / _READY).exists() and (folder / "bin/python").exists()):
            _build(folder, request)
            _trim(cache, request)
        (folder / _READY).touch()
    return str(folder / "bin/python")


def _output(*argv: str) -> str | None:
    try:
        done = subprocess.run(argv, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    except OSError:
        return None
    return None if done.returncode else done.stdout.strip()


def _build(folder: Path, request: dict[str, Any]) -> None:
    uv, version = request["uv"], request["version"]
    # The daemon's own interpreter comes first, and then those on the path.
    os.environ["PATH"] = os.pathsep.join(
        (os.path.dirname(os.path.realpath(sys.executable)), *request["search"])
    )
    python = _output(uv, "python", "find", "--system", "--no-project", version) if version else sys.executable
    if not python:
        raise _NoEnvironmentError(
            f"it has no Python {version}; install that there, or add its folder to [python] search"
        )
    shutil.rmtree(folder, ignore_errors=True)
    try:
        _uv(uv, "venv", "--no-project", "--python", python, str(folder))
        if wanted := "\n".join(request["packages"]):
            (listing := folder / "requirements.txt").write_text(wanted)
            exact = ["--no-deps"] if request["exact"] else []
            _uv(uv, "pip", "install", *exact, "--python", str(folder / "bin/python"), "-r", str(listing))
    except _NoEnvironmentError:
        shutil.rmtree(folder, ignore_errors=True)
        raise


def _uv(*argv: str) -> None:
    done = subprocess.run(
        [*argv, "--quiet", "--color", "never"], capture_output=True, text=True, errors="replace"
    )
    if done.returncode:
        raise _NoEnvironmentError(
            f"its environment cannot be built; uv says: {' '.join(done.stderr.split())}"
        )


def _trim(cache: Path, request: dict[str, Any]) -> None:
    """Keeps the cache within its room: first without uv's downloads, then without the longest unused."""
    if _size(cache) > request["cache_bytes"]:
        shutil.rmtree(cache / "uv", ignore_errors=True)
    unused = [
        each for each in cache.iterdir() if each.is_dir() and each.name not in ("uv", *request["in_use"])
    ]
    for folder in sorted(
        unused, key=lambda each: (each / _READY).exists() and (each / _READY).stat().st_mtime
    ):
        if _size(cache) > request["cache_bytes"] or not (folder / _READY).exists():
            shutil.rmtree(folder, ignore_errors=True)


def _size(folder: Path) -> int:
    """Environments share files by hard links, and each of those counts once."""
    found = (os.lstat(os.path.join(above, name)) for above, _, names in os.walk(folder) for name in names)
    return sum({each.st_ino: each.st_size for each in found}.values())


if __name__ == "__main__":
    with open(int(sys.argv[1])) as asked, open(int(sys.argv[2]), "w") as answer:
        try:
            json.dump({"path": _resolve(json.load(asked))}, answer)
        except (_NoEnvironmentError, OSError) as error:
            json.dump({"error": str(error)}, answer)
