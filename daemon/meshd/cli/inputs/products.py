"""Inputs on the command line, as GNU parallel takes them: `::: A B ::: 1 2`.

With one list, an input is its text. With several, it is an object whose fields are named 1, 2 and so on.
"""

import itertools
import math
import os
from typing import Any

from meshd.cli.inputs.items import read_lines
from meshd.runner import template
from meshd_protocol.errors import invalid, over_limit

# Values follow three colons, and files of them follow four. With a plus, they pair up with the list before.
_SEPARATORS = (":::", ":::+", "::::", "::::+")
_WITH_PLACEHOLDERS = ("send", "collect")
_MAX_ITEMS = 10**8


def resolve(options: dict[str, Any]) -> None:
    """Moves the lists from the command to `inputs`, and rewrites the options' placeholders to fit."""
    words = list(options["command"])
    start = next((at for at, word in enumerate(words) if word in _SEPARATORS), None)
    # A command that runs GNU parallel keeps its own.
    if start is None or "parallel" in map(os.path.basename, words[:start]):
        return
    command, groups = words[:start], _linked_lists(words[start:])
    count = sum(len(group) for group in groups)
    rows = (sum(row, ()) for row in itertools.product(*(list(zip(*group, strict=False)) for group in groups)))
    if math.prod(min(map(len, group)) for group in groups) > _MAX_ITEMS:
        raise over_limit(f"the lists after ::: give more than the limit of {_MAX_ITEMS:,} items")
    if count == 1:
        options["inputs"] = (value for (value,) in rows)
    elif options["function"]:
        options["inputs"] = map(list, rows)
    else:
        options["inputs"] = ({str(number): value for number, value in enumerate(row, 1)} for row in rows)
    options["command"] = tuple(_command(command, count, options))
    for name in _WITH_PLACEHOLDERS:
        options[name] = tuple(word for each in options[name] for word in _rewritten(each, count))
    if options.get("output"):
        options["output"] = " ".join(_rewritten(options["output"], count))


def _linked_lists(words: list[str]) -> list[list[list[str]]]:
    """The lists, in groups whose values go together."""
    groups: list[list[list[str]]] = []
    starts = [at for at, word in enumerate(words) if word in _SEPARATORS]
    for start, stop in itertools.pairwise([*starts, len(words)]):
        separator, *given = words[start:stop]
        from_files = separator.startswith("::::")
        if from_files and not given:
            raise invalid(f"{separator} needs the name of a file after it")
        for values in [list(read_lines(each, null=False)) for each in given] if from_files else [given]:
            if not (groups and separator.endswith("+")):
                groups.append([])
            groups[-1].append(values)
    return groups


def _command(command: list[str], count: int, options: dict[str, Any]) -> list[str]:
    if options["function"]:
        return command
    if not command and not (options["program"] or options["file"]):
        # Each input is a command of its own.
        options["shell"] = None
        return template.shell_command(" ".join(_rewritten("{}", count)))
    appends = options["append_input"] is not False
    if count == 1:
        options["append_input"] = appends or None
    elif appends and not any(_positions(name, count) for name in template.names_in(command)):
        added = template.with_input(command)[len(command) :]
        # Of two, the first is only there to be a shell's `$0`.
        command = [*command, *["sh"] * (len(added) - 1), *added[-1:]]
    return [word for each in command for word in _rewritten(each, count)]


def _positions(name: str, count: int) -> list[int]:
    """The lists that a placeholder stands for, from 1."""
    field = template.field_of(name)
    if not field:
        return list(range(1, count + 1))
    named = {str(number): number for number in range(1, count + 1)}
    named |= {str(number - count - 1): number for number in range(1, count + 1)}
    return [named[field]] if field in named else []


def _rewritten(argument: str, count: int) -> list[str]:
    """The argument with the placeholders that the inputs have. `{}` gives a word for each list."""
    words = [""]
    for literal, name in template.parse(argument):
        words[-1] += literal
        if name is None:
            break
        form = name.removeprefix(template.field_of(name))
        own = [f"{{{number if count > 1 else ''}{form}}}" for number in _positions(name, count)]
        first, *rest = own or [f"{{{name}}}"]
        words[-1] += first
        words += rest
    return words
