"""Reads the files that a command is given: jobs, fleets and text. `-` is standard input."""

import codecs
import io
import sys
import tomllib
from collections import Counter
from typing import Any

from meshd.base.system_files import read_limited
from meshd.cli.terminal import say
from meshd_protocol.errors import MeshdError, invalid
from meshd_protocol.fleet import Device, MemberView
from meshd_protocol.models import refuse_unknown, validate
from meshd_protocol.units import parse_size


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


_SIZES = (
    *("memory", "memory_available", "memory_claimed"),
    *("claimed", "reserved", "memory_used", "others_memory"),
)


def read_fleet(path: str) -> list[MemberView]:
    rows = read_data(path, toml=False)
    if not isinstance(rows, list):
        raise invalid(f"{path}: a fleet file is a JSON list of members")
    members: dict[str, MemberView] = {}
    device_fields: set[str] = set()
    for number, row in enumerate(rows, 1):
        try:
            member = _member(row)
        except MeshdError as error:
            raise invalid(f"{path}: member {number}: {error}") from None
        if members.setdefault(member.name, member) is not member:
            raise invalid(f"{path}: two members are named {member.name!r}")
        device_fields.update(*row.get("devices", ()))
    try:
        refuse_unknown(sorted(device_fields), Device.model_fields)
    except ValueError as error:
        # A misspelt `memory` would otherwise pass for a device that holds anything.
        say(f"{path}: ignored in a device: {error}")
    return list(members.values())


def _member(row: Any) -> MemberView:
    _to_bytes(row)
    devices = row.get("devices") if isinstance(row, dict) else None
    counts: Counter[str] = Counter()
    for device in devices if isinstance(devices, list) else ():
        if isinstance(device, dict):
            _to_bytes(device)
            backend = str(device.get("backend"))
            device.setdefault("index", counts[backend])
            counts[backend] += 1
    member = validate(MemberView, row)
    if len({device.key for device in member.devices}) < len(member.devices):
        raise invalid("two devices have the same backend and index")
    return member


def _to_bytes(fields: object) -> None:
    for name in _SIZES:
        if isinstance(fields, dict) and isinstance(text := fields.get(name), str):
            try:
                fields[name] = parse_size(text)
            except ValueError as error:
                raise invalid(f"{name}: {error}") from None
