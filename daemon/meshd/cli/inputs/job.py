"""Makes a job's document of its options. Most become the field of their name."""

import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import Any

from meshd.cli.inputs.files import read_job
from meshd.cli.inputs.items import read_csv_rows, read_json_values, read_lines
from meshd.cli.terminal import say
from meshd.runner import template
from meshd_protocol.errors import invalid

# Options that go inside `model`. Those of `needs` are its fields.
_MODEL_OPTIONS = ("engine", "context", "cpu_offload", "distributed", "utilization")
_COMMA_LISTS = ("backends", "devices", "members")
_MAPPINGS = ("env", "labels", "prefer", "avoid")
# The fields that give a job its items. A job has at most one.
_ITEM_SOURCES = ("count", "array", "inputs", "upload", "after_each")
_MIN_SIMILARITY = 0.7
# Comparing two names is quadratic in their length.
_MAX_NAME_CHARS = 100
_MAX_NAMES = 50


def document_from(options: dict[str, Any]) -> dict[str, Any]:
    """A new job's document: the given fields, with the checks and defaults that depend on several."""
    document = fields_from(options)
    if "%" in str(document.get("array")):
        raise invalid("--array takes no limit after %; meshd has -j N")
    if not document.keys() & {"program", "command", "function", "model"} and not options.get("file"):
        raise invalid("nothing to run: give a command after --, or --program, --function, --model or --file")
    if not options.get("model") and not options.get("file") and "model" in document:
        raise invalid(f"--{next(iter(document['model'])).replace('_', '-')} goes with --model")
    if isinstance(model := document.get("model"), dict) and isinstance(model.get("path"), str):
        model.setdefault("engine", "llama.cpp" if model["path"].lower().endswith(".gguf") else "vllm")
    if options.get("each_line") is not None and document.keys() & {"program", "command"}:
        document.setdefault("append_input", True)
    command = document.get("command")
    if options["command"] and command and not document.get("shell"):
        _refuse_shell_line(command)
    if isinstance(command, list) and document.keys() & _ITEM_SOURCES:
        _refuse_slot_number(command)
    if (options.get("from_csv") or options.get("from_json")) and isinstance(command, list):
        document["inputs"] = _checked_against_placeholders(document["inputs"], command)
    return document


def fields_from(options: dict[str, Any]) -> dict[str, Any]:
    """The fields that `--file` and the other options give, and no others, so a retry can take them too."""
    given = {
        key: _field_value(key, value) for key, value in options.items() if value is not None and value != ()
    }
    inputs = _inputs(given)
    if given.get("max_parallel") == 0:
        given["max_parallel"] = None
    document = read_job(given.pop("file")) if "file" in given else {}
    if given.pop("any_code", False):
        given["code"] = []
    if given.pop("no_collect", False) and given.setdefault("collect", []):
        raise invalid("--collect and --no-collect cannot be combined")
    if given.pop("no_environment", False):
        given["environment"] = False
    if given.keys() & {"with_packages", "requirements"}:
        from meshd.client.environment import read_requirements

        listed = read_requirements(Path(given["requirements"])) if "requirements" in given else []
        given["requirements"] = [*listed, *given.pop("with_packages", ())]
    if "checkpoint_every" in given:
        given.setdefault("checkpoint", True)
    if inputs is not None:
        given["inputs"] = inputs
    if given.keys() & _ITEM_SOURCES:
        document = {key: value for key, value in document.items() if key not in _ITEM_SOURCES}
    from meshd_protocol.resources import Needs

    for field, keys in (("needs", Needs.model_fields), ("model", _MODEL_OPTIONS)):
        if inner := {key: given.pop(key) for key in keys if key in given}:
            given[field] = given.get(field, {}) | inner
    if "command" in given and {"program", "model"} & {*given, *document}:
        given["args"] = given.pop("command")
    return _merged(document, given)


def _inputs(given: dict[str, Any]) -> Iterable[Any] | None:
    """Opens the file of inputs that an option names, if any, and removes those options from `given`."""
    null = given.pop("null", False)
    if null and "each_line" not in given:
        raise invalid("-0 goes with --each-line")
    readers: dict[str, Callable[[str], Iterable[Any]]] = {
        "each_line": partial(read_lines, null=null),
        "from_json": read_json_values,
        "from_csv": read_csv_rows,
    }
    named = [key for key in (*readers, *_ITEM_SOURCES) if key in given]
    flags = [":::" if key == "inputs" else f"--{key.replace('_', '-')}" for key in named]
    if len(named) > 1:
        raise invalid(f"{' and '.join(flags)} cannot be combined; give one of them")
    if not named or named[0] not in readers:
        return None
    path = given.pop(named[0])
    if path == "-" == given.get("file"):
        raise invalid(f"--file and {flags[0]} cannot both read stdin")
    return readers[named[0]](path)


def _field_value(key: str, value: Any) -> Any:
    if key in _COMMA_LISTS:
        return [name.strip() for names in value for name in names.split(",")]
    if key in ("after", "after_any"):
        return [job for jobs in value for job in jobs]
    if key in _MAPPINGS:
        return dict(value)
    return list(value) if isinstance(value, tuple) else value


def _merged(base: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    merged = base | over
    for key in over.keys() & {"needs", "model", *_MAPPINGS}:
        if isinstance(base.get(key), dict) and isinstance(over[key], dict):
            merged[key] = _merged(base[key], over[key])
    return merged


def _refuse_shell_line(command: list[str]) -> None:
    program = command[0]
    is_line = len(command) == 1 and " " in program and not program.startswith(("/", "{"))
    if is_line and not os.path.exists(program) and not shutil.which(program):
        raise invalid(f"{program[:60]!r} is a line for a shell, and no program's name; add --shell")


def _refuse_slot_number(arguments: Iterable[object]) -> None:
    if "%" in template.names_in(list(map(str, arguments))):
        fix = "use {index}, or --gpus for a device"
        raise invalid(f"{{%}} is GNU parallel's slot number, and a fleet has none; {fix}")


def _checked_against_placeholders(inputs: Iterable[Any], arguments: Iterable[object]) -> Iterator[Any]:
    """Passes the inputs on. A field that the command uses has to be in all of them, or in none."""
    names = template.names_in(list(map(str, arguments)))
    fields = (names | set(map(template.field_of, names))) - {"", "index"}
    first: set[str] = set()
    for number, each in enumerate(inputs):
        used = fields & each.keys() if isinstance(each, dict) else set()
        if not number:
            first = used
            for warning in _placeholder_warnings(names, each) if isinstance(each, dict) else ():
                say(warning)
        elif used != first:
            name = min(used ^ first)
            lacking, having = (number, 0) if name in first else (0, number)
            raise invalid(f"input {lacking} has no field {name[:40]!r}, which input {having} has; add it")
        yield each


def _placeholder_warnings(names: set[str], fields: dict[str, Any]) -> Iterator[str]:
    """Warns of placeholders that would not be filled as meant. Other braces are the command's own."""
    names = {name if name in fields else template.field_of(name) for name in names} - {"", "#"}
    if "index" in names and "index" in fields:
        yield "{index} is the item's index; rename the field 'index' to use that"
    known = {name.lower(): name for name in fields if len(name) <= _MAX_NAME_CHARS}
    for name in sorted(names - {"index", *fields})[:_MAX_NAMES]:
        for near in get_close_matches(name[:_MAX_NAME_CHARS].lower(), known, 1, _MIN_SIMILARITY):
            yield f"{{{name}}} is no field of an input, so it is not filled; did you mean {{{known[near]}}}?"
