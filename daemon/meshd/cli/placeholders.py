"""Tells of a `{field}` that looks misspelt. Other braces are the command's own."""

from collections.abc import Iterable, Iterator
from difflib import get_close_matches
from typing import Any

from meshd.cli.terminal import say
from meshd.runner import template

_LIKENESS = 0.7
# Comparing two names is quadratic in their length.
_LONGEST_NAME = 100
_MOST_NAMES = 50


def watched(inputs: Iterable[Any], arguments: Iterable[object]) -> Iterator[Any]:
    """The same inputs. The first one's fields stand for all."""
    rest = iter(inputs)
    for first in rest:
        for doubt in _doubts(arguments, first) if isinstance(first, dict) else ():
            say(doubt)
        yield first
        break
    yield from rest


def _doubts(arguments: Iterable[object], fields: dict[str, Any]) -> Iterator[str]:
    names = {name for each in arguments for _, name in template.parse(str(each)) if name}
    if "index" in names and "index" in fields:
        yield "{index} is the item's index; rename the field 'index' to use that"
    known = {name.lower(): name for name in fields if len(name) <= _LONGEST_NAME}
    for name in sorted(names - {"index", *fields})[:_MOST_NAMES]:
        for near in get_close_matches(name[:_LONGEST_NAME].lower(), known, 1, _LIKENESS):
            yield f"{{{name}}} is no field of an input, so it is not filled; did you mean {{{known[near]}}}?"
