"""The options that describe a job, and the document that they add up to."""

import json
import os
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import click

from meshd.cli.files import read_job, read_lines
from meshd.cli.options import F
from meshd.cli.structured_inputs import read_csv_rows, read_json_values
from meshd.runner.template import has_placeholder
from meshd_protocol.errors import invalid


def _pair(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not key or not equals:
        raise ValueError(f"{text[:40]!r} is not of the form KEY=VALUE")
    return key, value


def _variable(text: str) -> tuple[str, str]:
    if "=" in text:
        return _pair(text)
    if text not in os.environ:
        raise ValueError(f"{text[:40]} is not set here; give NAME=VALUE")
    return text, os.environ[text]


def _value(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        if text.lstrip().startswith(("{", "[")):
            raise ValueError(f"not valid JSON: {error}") from None
        return text


def _option(flags: str, metavar: str, text: str, kind: Any = str, **more: Any) -> Any:
    return click.option(*flags.split(), metavar=metavar, help=text, type=kind, **more)


_OPTIONS = (
    _option("--file", "JOB", "A job document in JSON or TOML. Other options override it."),
    _option("--program", "NAME", "A program that members offer. COMMAND then holds its arguments."),
    _option("--function", "MODULE:CALLABLE", "A Python function to call for each item."),
    _option("--count", "N", "Items 0 to N-1.", int),
    _option("--array", "RANGES", "Items by index, such as 1-10,20-40:2."),
    _option("--each-line", "FILE", "An item for each line that is not blank; - is stdin."),
    click.option(
        "-0", "--null", is_flag=True, help="The lines of --each-line end in NUL, as from find -print0."
    ),
    _option("--from-json", "FILE", "An item for each entry of a JSON array, or each JSON line."),
    _option("--from-csv", "FILE", "An item for each row; the first row names the {fields}."),
    _option("--setup", "VALUE", "JSON or text for the program's set-up.", _value),
    _option("--python", "PATH", "The interpreter for --function."),
    _option("--env", "NAME[=VALUE]", "Set a variable, or copy yours.", _variable, multiple=True),
    _option("--cwd", "DIR", "Where items run. Default for ad-hoc work: here.", os.path.abspath),
    _option("--cpus", "N", "CPUs an item. Default: 1.", float),
    _option("--memory", "SIZE", "Memory an item, such as 512MiB."),
    _option("--gpus", "N", "Devices an item, or a fraction of one.", float),
    _option("--vram", "SIZE", "Device memory an item."),
    _option("--backends --backend", "NAME,...", "Allowed backends, such as cuda.", multiple=True),
    _option("--compute-capability", "X.Y", "The lowest compute capability."),
    _option("--arch", "NAME", "The members' architecture."),
    _option("--labels --label", "KEY=VALUE", "A label that members must have.", _pair, multiple=True),
    _option("--paths --path", "PATH", "A path that members must have.", os.path.abspath, multiple=True),
    _option("--devices --device", "ID,...", "Allowed devices, such as ws1:cuda:0.", multiple=True),
    _option("--members --member", "NAME,...", "Allowed members.", multiple=True),
    _option("--prefer", "KEY=VALUE", "A label that raises a member's score.", _pair, multiple=True),
    _option("--avoid", "KEY=VALUE", "A label that rejects a member.", _pair, multiple=True),
    _option("--attempts", "N", "Tries an item. Default: 3.", int),
    _option("--timeout", "T", "Time an attempt, such as 90s."),
    _option("--deadline", "T", "Time for the whole job."),
    _option("--grace", "T", "Time between TERM and KILL. Default: 10s."),
    _option("--priority", "N", "Higher goes first. Default: 0.", int),
    _option("--max-parallel", "N", "Items at a time.", int),
    _option("--max-failures", "N", "Stop when more items than this have failed.", int),
    click.option("--no-overlap", is_flag=True, default=None, help="Never run one item in two places."),
    _option("--results", "all|failures|none", "Which outputs to keep. Default: all."),
    _option("--name", "TEXT", "A label for the job."),
    _option("--user", "NAME", "The fair-share account. Default: your login name."),
    _option("--idempotency-key", "KEY", "A repeat with this key is the same job."),
    click.argument("command", nargs=-1, type=click.UNPROCESSED),
)
_NEEDS = (
    "cpus",
    "memory",
    "gpus",
    "vram",
    "backends",
    "compute_capability",
    "arch",
    "labels",
    "paths",
    "devices",
)
_COMMA_LISTS = ("backends", "devices", "members")
_MAPPINGS = ("env", "labels", "prefer", "avoid")
_ITEM_SOURCES = ("count", "array", "inputs", "upload")


def job_options(command: F) -> F:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def document_from(options: dict[str, Any]) -> dict[str, Any]:
    given = {key: _shaped(key, value) for key, value in options.items() if value not in (None, ())}
    lines = given.get("each_line")
    inputs = _inputs(given)
    document = read_job(given.pop("file")) if "file" in given else {}
    if inputs is not None:
        given["inputs"] = inputs
    if given.keys() & _ITEM_SOURCES:
        document = {key: value for key, value in document.items() if key not in _ITEM_SOURCES}
    if "command" in given and ("program" in given or "program" in document):
        given["args"] = given.pop("command")
    if needs := {key: given.pop(key) for key in _NEEDS if key in given}:
        given["needs"] = needs
    document = _merged(document, given)
    if not document.keys() & {"program", "command", "function"} and not options["file"]:
        raise invalid("nothing to run: give a command after --, or --program, --function or --file")
    command = document.get("command")
    if (
        lines is not None
        and isinstance(command, list)
        and not any(has_placeholder(str(part)) for part in command)
    ):
        document["command"] = [*command, "{}"]
    return document


def _inputs(given: dict[str, Any]) -> Iterable[Any] | None:
    """Takes the options that name a file of inputs out of `given`."""
    null = given.pop("null")
    if null and "each_line" not in given:
        raise invalid("-0 goes with --each-line")
    readers: dict[str, Callable[[str], Iterable[Any]]] = {
        "each_line": partial(read_lines, null=null),
        "from_json": read_json_values,
        "from_csv": read_csv_rows,
    }
    sources = [key for key in (*readers, *_ITEM_SOURCES) if key in given]
    flags = [f"--{key.replace('_', '-')}" for key in sources]
    if len(sources) > 1:
        raise invalid(f"{' and '.join(flags)} cannot be combined; give one of them")
    if not sources or sources[0] not in readers:
        return None
    path = given.pop(sources[0])
    if path == "-" == given.get("file"):
        raise invalid(f"--file and {flags[0]} cannot both read stdin")
    return readers[sources[0]](path)


def _shaped(key: str, value: Any) -> Any:
    if key in _COMMA_LISTS:
        return [name.strip() for names in value for name in names.split(",")]
    if key in _MAPPINGS:
        return dict(value)
    return list(value) if isinstance(value, tuple) else value


def _merged(base: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    merged = base | over
    for key in over.keys() & {"needs", *_MAPPINGS}:
        if isinstance(base.get(key), dict) and isinstance(over[key], dict):
            merged[key] = _merged(base[key], over[key])
    return merged
