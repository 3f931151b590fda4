"""Folders as dicts: a file is its bytes, a link its target, and an empty folder `name/` is None."""

import os
from pathlib import Path

Contents = dict[str, bytes | str | None]


def plant(folder: Path, files: Contents) -> Path:
    """A file that begins with `#!` can be run."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, data in files.items():
        path = folder / name
        (path if data is None else path.parent).mkdir(parents=True, exist_ok=True)
        if isinstance(data, str):
            path.symlink_to(data)
        elif data is not None:
            path.write_bytes(data)
            path.chmod(0o755 if data.startswith(b"#!") else 0o644)
    return folder


def contents(folder: Path) -> Contents:
    found: Contents = {}
    for path in folder.rglob("*"):
        name = str(path.relative_to(folder))
        if path.is_symlink():
            found[name] = os.readlink(path)
        elif path.is_file():
            found[name] = path.read_bytes()
        elif not any(path.iterdir()):
            found[name + "/"] = None
    return found
