"""Reads the files that a command is given. `-` is standard input."""

import codecs
import io
import sys
import tomllib
from collections.abc import Iterator
from typing import Any

from meshd.base.small_files import read_limited
from meshd_protocol import limits
from meshd_protocol.errors import MeshdError, invalid, over_limit

BYTE_ORDER_MARK = "\ufeff"
_BLOCK = 1 << 16


def read_job(path: str) -> dict[str, Any]:
    document = read_data(path)
    if not isinstance(document, dict):
        raise invalid(f"{path}: a job is an object of named fields")
    return document


def read_data(path: str, *, toml: bool = True) -> Any:
    """JSON or TOML, by the file's suffix or else by how it begins."""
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


def read_lines(path: str, *, null: bool) -> Iterator[str]:
    """Opens the file now and reads it as it is used. Bytes that are not UTF-8 reach the command unchanged."""
    if null:
        file = io.TextIOWrapper(_open(path), "utf-8", "surrogateescape", newline="")
        return filter(None, _split(path, file, "\0"))
    return _lines(path, open_text(path))


def open_text(path: str, *, errors: str = "surrogateescape", newline: str | None = "\n") -> io.TextIOWrapper:
    file = _open(path)
    # Excel's "Unicode text" is UTF-16, and so is what Windows PowerShell's `>` writes.
    wide = file.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return io.TextIOWrapper(file, "utf-16" if wide else "utf-8-sig", errors, newline)


def _open(path: str) -> io.BufferedReader:
    try:
        return open(sys.stdin.fileno() if path == "-" else path, "rb", closefd=path != "-")
    except OSError as error:
        raise invalid(f"{path}: {error.strerror}") from None


def _lines(path: str, file: io.TextIOWrapper) -> Iterator[str]:
    for line in _split(path, file, None):
        # Files that were joined with `cat` keep the mark that each began with.
        if (line := line.removeprefix(BYTE_ORDER_MARK)).strip(" \t\r"):
            yield line.removesuffix("\r")


def _split(path: str, file: io.TextIOWrapper, end: str | None) -> Iterator[str]:
    number, rest = 1, ""
    try:
        with file:
            while block := file.read(_BLOCK):
                # A lone CR ends lines only in a file that has no LF. Elsewhere it is part of a name.
                end = end or ("\r" if "\r" in block[:-1] and "\n" not in block else "\n")
                *lines, rest = (rest + block).split(end)
                if end != "\0" and "\0" in block:
                    number += next(at for at, line in enumerate([*lines, rest]) if "\0" in line)
                    raise invalid(f"{path}: line {number} holds a NUL; for `find -print0`, add -0")
                if len(lines) == _BLOCK and end == "\0":
                    raise invalid(f"{path}: it holds nothing but NULs; give a list of names")
                yield from lines
                number += len(lines)
                if len(rest) > limits.INPUT_BYTES:
                    raise too_long(path, number)
    except UnicodeError as error:
        raise invalid(f"{path}: {error}") from None
    yield rest


def too_long(path: str, line: int) -> MeshdError:
    return over_limit(
        f"{path}: line {line} is over the limit of {limits.INPUT_BYTES // limits.KIB} KiB an input"
    )
