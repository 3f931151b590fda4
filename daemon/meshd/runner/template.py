"""Fills a command's placeholders. It works inside one argument, once, so an input is never re-read."""

from __future__ import annotations

from . import quoting

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, List, Tuple

    # Literal text, then what is in the braces that follow it: `{name}` for doubled ones. The last has None.
    Pieces = List[Tuple[str, "str | None"]]

_SHELLS = ("sh", "bash", "dash", "ash", "ksh", "zsh")


def _base_name(path: str) -> str:
    return path.rpartition("/")[2]


def _folder(path: str) -> str:
    above, slash, _ = path.rstrip("/").rpartition("/")
    return above.rstrip("/") or ("/" if slash or path.startswith("/") else ".")


def _without_extension(path: str) -> str:
    stem, dot, extension = path.rpartition(".")
    return stem if dot and "/" not in extension else path


# GNU parallel's, which may follow a field's name too. The longer ones are tried first.
_FORMS: dict[str, Callable[[str], str]] = {
    "//": _folder,
    "/.": lambda path: _without_extension(_base_name(path)),
    "/": _base_name,
    ".": _without_extension,
}


def parse(argument: str) -> Pieces:
    pieces: Pieces = []
    literal, at = "", 0
    while (opening := argument.find("{", at)) >= 0:
        closing = argument.find("}", opening)
        name = argument[opening + 1 : closing]
        literal += argument[at:opening]
        if name.rfind("{") == 0 and closing > 0 and argument.startswith("}}", closing):
            pieces.append((literal, name + "}"))
            literal, at = "", closing + 2
        elif closing < 0 or "{" in name or argument.endswith("$", 0, opening):
            literal, at = literal + "{", opening + 1
        else:
            pieces.append((literal, name))
            literal, at = "", closing + 1
    return [*pieces, (literal + argument[at:], None)]


def names_in(argv: list[str]) -> set[str]:
    """What is in single braces, whether or not an input fills it."""
    return {name for each in argv for _, name in parse(each) if name is not None and name[:1] != "{"}


def field_of(name: str) -> str:
    """The name without the form that follows it. For the input itself, that leaves nothing."""
    return next((name[: -len(form)] for form in _FORMS if name.endswith(form)), name)


def with_input(argv: list[str], shell: bool = False) -> list[str]:
    """Appends the input as the last argument, unless the command says where it or the index goes."""
    if any(name in ("index", "#") or not field_of(name) for name in names_in(argv)):
        return argv
    if shell:
        return [*argv[:-1], argv[-1] + " {}"]
    # A shell takes the first argument after its script for `$0`, and only the next for `$1`.
    if _ends_in_shell_script(argv) and (_uses(argv[-1], "1") or not _uses(argv[-1], "0")):
        return [*argv, "{}", "{}"]
    return [*argv, "{}"]


def filled(argv: list[str], templated: int | None, index: int, value: Any, shell: bool = False) -> list[str]:
    """Fills the first `templated` arguments, or all of them. A `shell` line is filled to be read."""
    if shell and templated != 0:
        return [*argv[:-1], _shell_line(parse(argv[-1]), index, value, quoting.quoted)]
    first = [fill(parse(each), index, value) for each in argv[:templated]]
    return first + argv[len(first) :]


def shell_command(line: str) -> list[str]:
    return ["bash", "-c", line]


def filled_shell_command(pieces: Pieces, index: int, value: Any) -> list[str]:
    """Fills a shell line to run it. Text that needs quotes goes in a variable, and so is never code."""
    texts: list[str] = []

    def variable(text: str) -> str:
        texts.append(text)
        return f'"${{meshd_{len(texts)}}}"'

    line = _shell_line(pieces, index, value, variable)
    if not texts:
        return shell_command(line)
    assignments = " ".join(f"meshd_{number}=${{{number}}}" for number in range(1, len(texts) + 1))
    return [*shell_command(f"{assignments}; set --; {line}"), "bash", *texts]


def _shell_line(pieces: Pieces, index: int, value: Any, word_for: Callable[[str], str]) -> str:
    line = ""
    for literal, name in pieces:
        line += literal
        text = None if name is None or name[:1] == "{" else _meaning(name, index, value)
        if text is None or quoting.is_plain(text):
            line += _replacement(name, index, value)
        else:
            line += quoting.outside_quotes(line, word_for(text))
    return line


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
    # Doubled braces escape only what would be filled. Go's and Jinja's templates stay as they are.
    if name[:1] == "{":
        return "{" + name + "}" if _meaning(name[1:-1], index, value) is None else name
    text = _meaning(name, index, value)
    return "{" + name + "}" if text is None else text


def _meaning(name: str, index: int, value: Any) -> str | None:
    if name == "":
        return as_text(value)
    if name == "index":
        return str(index)
    fields = value if isinstance(value, dict) else {}
    if name in fields:
        return as_text(fields[name])
    if name == "#":
        return str(index + 1)
    field = field_of(name)
    if field == name or (field and field not in fields):
        return None
    return _FORMS[name[len(field) :]](as_text(fields[field] if field else value))


def _ends_in_shell_script(argv: list[str]) -> bool:
    """Whether it ends as `sh -c SCRIPT` and `timeout 5 bash -eo pipefail -c SCRIPT` do."""
    words, has_c = argv[:-1], False
    while words and _base_name(words[-1]) not in _SHELLS:
        word = words.pop()
        if word[:1] in ("-", "+"):
            has_c |= word[:2] != "--" and "c" in word
        elif not (words and words[-1][:1] in ("-", "+") and words[-1][-1] in "oO"):
            return False
    return has_c and bool(words)


def _uses(script: str, parameter: str) -> bool:
    return f"${parameter}" in script or "${" + parameter in script
