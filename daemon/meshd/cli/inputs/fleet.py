"""Reads a fleet file, which `members --json` printed or somebody wrote by hand."""

from collections import Counter
from typing import Any

from meshd.cli.inputs.files import read_data
from meshd.cli.terminal import say
from meshd_protocol.errors import MeshdError, invalid
from meshd_protocol.fleet import Device, MemberView
from meshd_protocol.models import refuse_unknown, validate
from meshd_protocol.units import parse_size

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
