"""The document that a command's job options add up to."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from meshd.cli.csv_inputs import read_csv_rows
from meshd.cli.files import read_job, read_lines
from meshd.cli.json_inputs import read_json_values
from meshd.cli.placeholders import refuse_slot_number, watched
from meshd_protocol.errors import invalid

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
_NESTED = {"needs": _NEEDS, "model": ("engine", "context", "cpu_offload", "distributed", "utilization")}
_COMMA_LISTS = ("backends", "devices", "members")
_MAPPINGS = ("env", "labels", "prefer", "avoid")
_ITEM_SOURCES = ("count", "array", "inputs", "upload")


def document_from(options: dict[str, Any]) -> dict[str, Any]:
    document = fields_from(options)
    if not document.keys() & {"program", "command", "function", "model"} and not options["file"]:
        raise invalid("nothing to run: give a command after --, or --program, --function, --model or --file")
    if not options["model"] and not options["file"] and "model" in document:
        raise invalid(f"--{next(iter(document['model'])).replace('_', '-')} goes with --model")
    if isinstance(model := document.get("model"), dict) and isinstance(model.get("path"), str):
        model.setdefault("engine", "llama.cpp" if model["path"].lower().endswith(".gguf") else "vllm")
    if options["each_line"] is not None and document.keys() & {"program", "command"}:
        document.setdefault("append_input", True)
    command = document.get("command")
    if isinstance(command, list) and document.keys() & _ITEM_SOURCES:
        refuse_slot_number(command)
    if (options["from_csv"] or options["from_json"]) and isinstance(command, list):
        document["inputs"] = watched(document["inputs"], command)
    return document


def fields_from(options: dict[str, Any]) -> dict[str, Any]:
    """Only what was given, so a retry can take them as its changes."""
    given = {key: _shaped(key, value) for key, value in options.items() if value not in (None, ())}
    inputs = _inputs(given)
    document = read_job(given.pop("file")) if "file" in given else {}
    if given.pop("any_code", False):
        given["code"] = []
    if given.pop("no_collect", False) and given.setdefault("collect", []):
        raise invalid("--collect and --no-collect cannot be combined")
    if "checkpoint_every" in given:
        given.setdefault("checkpoint", True)
    if inputs is not None:
        given["inputs"] = inputs
    if given.keys() & _ITEM_SOURCES:
        document = {key: value for key, value in document.items() if key not in _ITEM_SOURCES}
    for field, keys in _NESTED.items():
        if inner := {key: given.pop(key) for key in keys if key in given}:
            given[field] = given.get(field, {}) | inner
    if "command" in given and {"program", "model"} & {*given, *document}:
        given["args"] = given.pop("command")
    return _merged(document, given)


def _inputs(given: dict[str, Any]) -> Iterable[Any] | None:
    """Takes the options that name a file of inputs out of `given`."""
    null = given.pop("null", False)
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
    if key in ("after", "after_any"):
        return [job for jobs in value for job in jobs]
    if key in _MAPPINGS:
        return dict(value)
    return list(value) if isinstance(value, tuple) else value


def _merged(base: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    merged = base | over
    for key in over.keys() & {*_NESTED, *_MAPPINGS}:
        if isinstance(base.get(key), dict) and isinstance(over[key], dict):
            merged[key] = _merged(base[key], over[key])
    return merged
