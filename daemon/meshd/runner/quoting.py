"""Puts text into a shell line so that it stays text, whichever quotes are open at that place."""

from __future__ import annotations

_PLAIN = frozenset("abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_@%+=:,./-")


def is_plain(text: str) -> bool:
    """Whether it means the same to a shell with and without quotes."""
    return bool(text) and _PLAIN.issuperset(text)


def quoted(text: str) -> str:
    return text if is_plain(text) else "'" + text.replace("'", "'\"'\"'") + "'"


def outside_quotes(line: str, word: str) -> str:
    """What to add to the beginning of a line for `word` to be read as if no quote were open."""
    quote = _open_quote(line)
    return quote + word + quote


def _open_quote(line: str) -> str:
    opened, escaped, last = [""], False, ""
    for char in line:
        inside = opened[-1]
        if escaped or (char == "\\" and inside != "'"):
            escaped, char = not escaped, ""
        elif char == inside:
            opened.pop()
        elif inside == "'":
            pass
        elif char == "(" and (inside != '"' or last == "$"):
            opened.append(")")
        elif char == "`" or (char in "'\"" and inside != '"'):
            opened.append(char)
        last = char
    return opened[-1] if opened[-1] in ("'", '"') else ""
