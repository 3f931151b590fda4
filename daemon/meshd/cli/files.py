"""Reads the files that a command is given. `-` is standard input."""

import codecs
import io
import sys
import tomllib
from collections.abc import Iterator
from typing import Any

from meshd_protocol.errors import MeshdError, invalid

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
        with _text(_open(path), errors="strict") as file:
            return file.read()
    except UnicodeError as error:
        raise invalid(f"{path}: not UTF-8 text ({error})") from None


def read_lines(path: str, *, null: bool) -> Iterator[str]:
    """Opens the file now and reads it as it is used. Bytes that are not UTF-8 reach the command unchanged."""
    file = _open(path)
    return _null_separated(file) if null else _lines(path, file)


def _open(path: str) -> io.BufferedReader:
    try:
        return open(sys.stdin.fileno() if path == "-" else path, "rb", closefd=path != "-")
    except OSError as error:
        raise invalid(f"{path}: {error.strerror}") from None


def _text(file: io.BufferedReader, *, errors: str) -> io.TextIOWrapper:
    # Windows PowerShell's `>` writes UTF-16.
    wide = file.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return io.TextIOWrapper(file, "utf-16" if wide else "utf-8-sig", errors, newline="\n")


def _lines(path: str, file: io.BufferedReader) -> Iterator[str]:
    try:
        with _text(file, errors="surrogateescape") as text:
            for number, line in enumerate(text, 1):
                if "\0" in line:
                    raise invalid(f"{path}: line {number} holds a NUL; for `find -print0`, add -0")
                # A lone CR ends lines only in a file that has no LF. Elsewhere it is part of a name.
                for part in line.split("\r") if number == 1 and "\n" not in line else [line]:
                    if part.strip(" \t\r\n"):
                        yield part.removesuffix("\n").removesuffix("\r")
    except UnicodeError as error:
        raise invalid(f"{path}: {error}") from None


def _null_separated(file: io.BufferedReader) -> Iterator[str]:
    with io.TextIOWrapper(file, "utf-8", "surrogateescape", newline="") as text:
        rest = ""
        while block := text.read(_BLOCK):
            *whole, rest = (rest + block).split("\0")
            yield from filter(None, whole)
        if rest:
            yield rest
