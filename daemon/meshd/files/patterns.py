"""Patterns as in a `.gitignore`.

One matches a path itself and not what is below it. That is how git reads them, and it matters beside a `!`.
"""

import contextlib
import re
from collections.abc import Iterable

_TOKEN = re.compile(
    r"(?P<depth>(?<![^/])\*\*(?:/|$))|\\(?P<escaped>.)|\[(?P<set>[!^]?\]?[^\]]*)\]|\*+|.", re.DOTALL
)
_TRAILING_SPACES = re.compile(r"(?<!\\) +$")
_WILDCARDS = {"*": "[^/]*", "?": "[^/]", "[": "(?!)", "\\": "(?!)"}


class Patterns:
    def __init__(self, lines: Iterable[str]) -> None:
        rules = [rule for line in lines if (rule := _rule(line))][::-1]
        self._ignores = [ignores for ignores, _ in rules]
        self._regex = re.compile("|".join(f"({regex})" for _, regex in rules) or "(?!)", re.DOTALL)

    def verdict(self, path: str) -> bool | None:
        """Whether the last pattern to match ignores the path, if any matches. A folder's ends in a slash."""
        found = self._regex.fullmatch(path)
        return self._ignores[found.lastindex - 1] if found and found.lastindex else None


def _rule(line: str) -> tuple[bool, str] | None:
    """Whether the line ignores or keeps, and its regex. None for a comment, or for what git cannot read."""
    line = _TRAILING_SPACES.sub("", line)
    pattern = line.removeprefix("!").removesuffix("/")
    if not pattern or line.startswith("#"):
        return None
    above = "" if "/" in pattern else "(?:.+/)?"
    regex = (
        above
        + _TOKEN.sub(_translated, pattern.removeprefix("/"))
        + "(?<!/)/"
        + ("" if line.endswith("/") else "?")
    )
    with contextlib.suppress(re.error):
        return not line.startswith("!"), re.compile(regex).pattern
    return None


def _translated(token: re.Match[str]) -> str:
    if depth := token["depth"]:
        return "(?:.+/)?" if depth.endswith("/") else ".+"
    if listed := token["set"]:
        negated = listed[0] in "!^"
        return f"(?!/)[{'^' * negated}{'-'.join(map(re.escape, listed[negated:].split('-')))}]"
    return (
        re.escape(token["escaped"]) if token["escaped"] else _WILDCARDS.get(token[0][0], re.escape(token[0]))
    )
