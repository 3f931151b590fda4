"""Durations (`90s`, `1h30m`) and sizes (`512MiB`, `4GB`, and `4G` for GiB as in Slurm)."""

import re
from typing import Annotated

from pydantic import BeforeValidator, Field

_NUMBER = r"([0-9]{1,20}(?:\.[0-9]{1,20})?|\.[0-9]{1,20})"
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_DURATION_PART = re.compile(rf"\s*{_NUMBER}\s*(ms|s|m|h|d)\s*")
_SIZE = re.compile(rf"\s*{_NUMBER}\s*(?:([kmgt])(ib|b|i)?|b)?\s*", re.IGNORECASE | re.ASCII)
_CENTURY = 100 * 365 * 86400


def parse_duration(text: str) -> float:
    if re.fullmatch(_NUMBER, text.strip()):
        return float(text)
    if not text or len(text) > 100 or _DURATION_PART.sub("", text):
        raise ValueError(f"{text[:40]!r} is not a duration; write seconds, or like 90s or 1h30m")
    return sum(float(number) * _SECONDS[unit] for number, unit in _DURATION_PART.findall(text))


def parse_size(text: str) -> int:
    match = _SIZE.fullmatch(text[:100])
    if not match:
        raise ValueError(f"{text[:40]!r} is not a size; write bytes, or like 512MiB or 4GB")
    number, prefix, suffix = match.groups("")
    base = 1000 if suffix.lower() == "b" else 1024
    return int(float(number) * base ** ("kmgt".index(prefix.lower()) + 1 if prefix else 0))


def format_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.4g} {unit}"
        size /= 1024
    return f"{size:.4g} TiB"


def check_memory_size(size: int) -> int:
    """Refuse a size under 1 MiB. Other schedulers read a bare number as megabytes or gigabytes."""
    if 0 < size < 2**20:
        number = size if size % 1024 or size < 2**17 else size // 1024
        likely = f"{number}{'G' if size < 100 else 'M'}"
        raise ValueError(f"{size:,} bytes is under 1 MiB; a bare number is bytes, so did you mean {likely}?")
    return size


Duration = Annotated[
    float,
    Field(ge=0, le=_CENTURY, strict=True),
    BeforeValidator(lambda value: parse_duration(value) if isinstance(value, str) else value),
]
Size = Annotated[
    int,
    Field(ge=0, lt=2**62, strict=True),
    BeforeValidator(lambda value: parse_size(value) if isinstance(value, str) else value),
]
