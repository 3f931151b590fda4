"""Reads the files that a command is given. `-` is standard input."""

import codecs
import io
import sys
import tomllib
from typing import Any

from meshd.base.small_files import read_limited
from meshd_protocol.errors import MeshdError, invalid


def read_job(path: str) -> dict[str, Any]:
    document = read_data(path)
    if not isinstance(document, dict):
        raise invalid(f"{path}: a job is an object of named fields")
    return document


def read_data(path: str, *, toml: bool = True) -> Any:
    """Parses JSON or TOML, by the file's suffix or else by how it begins."""
    from meshd_protocol import codec

    text = read_text(path)
    like_json = path.lower().endswith(".json") or text.lstrip().startswith("{")
    try:
        return tomllib.loads(text) if toml and not like_json else codec.load_json(text.encode())
    except MeshdError as error:
        raise invalid(f"{path}: {error}") from None
    except (ValueError, RecursionError) as error:
        raise invalid(f"{path}: not valid TOML: {error}") from None


def read_text(path: str) -> str:
    try:
        with open_text(path, errors="strict") as file:
            return read_limited(file, path)
    except UnicodeError as error:
        raise invalid(f"{path}: not UTF-8 text ({error})") from None


def open_text(path: str, *, errors: str = "surrogateescape", newline: str | None = "\n") -> io.TextIOWrapper:
    file = open_binary(path)
    # Excel's "Unicode text" is UTF-16, and so is what Windows PowerShell's `>` writes.
    wide = file.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return io.TextIOWrapper(file, "utf-16" if wide else "utf-8-sig", errors, newline)


def open_binary(path: str) -> io.BufferedReader:
    try:
        return open(sys.stdin.fileno() if path == "-" else path, "rb", closefd=path != "-")
    except OSError as error:
        raise invalid(f"{path}: {error.strerror}") from None
