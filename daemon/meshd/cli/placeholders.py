"""Tells of a placeholder that would not be filled as it was meant. Other braces are the command's own."""

from collections.abc import Iterable, Iterator
from difflib import get_close_matches
from typing import Any

from meshd.cli.terminal import say
from meshd.runner import template
from meshd_protocol.errors import invalid

_LIKENESS = 0.7
# Comparing two names is quadratic in their length.
_LONGEST_NAME = 100
_MOST_NAMES = 50


def refuse_slot_number(arguments: Iterable[object]) -> None:
    if "%" in template.names_in(list(map(str, arguments))):
        raise invalid(
            "{%} is GNU parallel's slot number, and a fleet has none; use {index}, or --gpus for a device"
        )


def watched(inputs: Iterable[Any], arguments: Iterable[object]) -> Iterator[Any]:
    """The same inputs. A field that the command uses has to be in all of them, or in none."""
    names = template.names_in(list(map(str, arguments)))
    fields = (names | set(map(template.field_of, names))) - {"", "index"}
    first: set[str] = set()
    for number, each in enumerate(inputs):
        used = fields & each.keys() if isinstance(each, dict) else set()
        if not number:
            first = used
            for doubt in _doubts(names, each) if isinstance(each, dict) else ():
                say(doubt)
        elif used != first:
            name = min(used ^ first)
            lacking, having = (number, 0) if name in first else (0, number)
            raise invalid(f"input {lacking} has no field {name[:40]!r}, which input {having} has; add it")
        yield each


def _doubts(names: set[str], fields: dict[str, Any]) -> Iterator[str]:
    names = {name if name in fields else template.field_of(name) for name in names} - {"", "#"}
    if "index" in names and "index" in fields:
        yield "{index} is the item's index; rename the field 'index' to use that"
    known = {name.lower(): name for name in fields if len(name) <= _LONGEST_NAME}
    for name in sorted(names - {"index", *fields})[:_MOST_NAMES]:
        for near in get_close_matches(name[:_LONGEST_NAME].lower(), known, 1, _LIKENESS):
            yield f"{{{name}}} is no field of an input, so it is not filled; did you mean {{{known[near]}}}?"
