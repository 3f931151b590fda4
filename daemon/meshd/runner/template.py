"""Fills a command's placeholders. It works inside one argument, once, so an input is never re-read."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, List, Tuple

    # Literal text, then the name in the braces that follow it. The last pair has None.
    Pieces = List[Tuple[str, "str | None"]]


def parse(argument: str) -> Pieces:
    pieces: Pieces = []
    literal, at = "", 0
    while (opening := argument.find("{", at)) >= 0:
        closing = argument.find("}", opening)
        name = argument[opening + 1 : closing]
        literal += argument[at:opening]
        if argument.startswith("{{}}", opening):
            literal, at = literal + "{}", opening + 4
        elif closing < 0 or "{" in name or argument[:opening].endswith("$"):
            literal, at = literal + "{", opening + 1
        else:
            pieces.append((literal, name))
            literal, at = "", closing + 1
    return [*pieces, (literal + argument[at:], None)]


def with_input(argv: list[str]) -> list[str]:
    """The input comes last, unless the command says where it or the index goes."""
    placed = any(name in ("", "index") for argument in argv for _, name in parse(argument))
    return argv if placed else [*argv, "{}"]


def fill(pieces: Pieces, index: int, value: Any) -> str:
    return "".join(literal + _replacement(name, index, value) for literal, name in pieces)


def as_text(value: Any) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    if isinstance(value, str) or type(value) is int:
        return str(value)
    import json

    return json.dumps(value, ensure_ascii=False, default=as_text)


def _replacement(name: str | None, index: int, value: Any) -> str:
    if name is None:
        return ""
    if name == "":
        return as_text(value)
    if name == "index":
        return str(index)
    return as_text(value[name]) if isinstance(value, dict) and name in value else "{" + name + "}"
