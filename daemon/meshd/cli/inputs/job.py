"""The options that describe a job. Each becomes the field of its name, but for those in `fields_from`."""

import json
import os
from collections.abc import Callable, Iterable, Iterator
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import Any

import click

from meshd.cli.inputs.files import read_job
from meshd.cli.inputs.items import read_csv_rows, read_json_values, read_lines
from meshd.cli.options import F, complete_job_ids, complete_members, complete_paths, job_id
from meshd.cli.terminal import say
from meshd.runner import template
from meshd_protocol.errors import invalid

# Options that go inside `model`. Those of `needs` are its fields.
_MODEL_OPTIONS = ("engine", "context", "cpu_offload", "distributed", "utilization")
_COMMA_LISTS = ("backends", "devices", "members")
_MAPPINGS = ("env", "labels", "prefer", "avoid")
# The fields that give a job its items. A job has at most one.
_ITEM_SOURCES = ("count", "array", "inputs", "upload")
_MIN_SIMILARITY = 0.7
# Comparing two names is quadratic in their length.
_MAX_NAME_CHARS = 100
_MAX_NAMES = 50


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


def _job_ids(text: str) -> list[int]:
    return [job_id(each.strip()) for each in text.split(",")]


def _model(text: str) -> dict[str, Any]:
    if text.lstrip().startswith("{"):
        return dict(_value(text))
    return {"path": os.path.abspath(text) if os.path.exists(text) else text}


def _interpreter(text: str) -> str:
    """Makes a path absolute, but not a bare name. Links stay, since a virtual environment is made of one."""
    return os.path.abspath(text) if "/" in text else text


def _option(flags: str, metavar: str, text: str, kind: Any = str, **more: Any) -> Any:
    if metavar in ("FILE", "DIR", "PATH"):
        more["shell_complete"] = complete_paths
    return click.option(*flags.split(), metavar=metavar, help=text, type=kind, **more)


def _flag(flags: str, text: str) -> Any:
    """A flag that is None when it is left out, so that it does not override a job file."""
    return click.option(*flags.split(), help=text, is_flag=True, default=None)


_MEMBERS = {"multiple": True, "shell_complete": complete_members}
_JOBS = {"kind": _job_ids, "multiple": True, "shell_complete": complete_job_ids}
_ITEM_OPTIONS = (
    _option("--count", "N", "Items 0 to N-1.", int),
    _option("--array", "RANGES", "Items by index, such as 1-10,20-40:2."),
    _option("--each-line", "FILE", "An item for each line that is not blank; - is stdin."),
    _flag("-0 --null", "The lines of --each-line end in NUL, as from find -print0."),
    _option("--from-json", "FILE", "An item for each entry of a JSON array, or each JSON line."),
    _option("--from-csv", "FILE", "An item for each row; the first row names the {fields}."),
)
_SETTING_OPTIONS = (
    _option("--file", "FILE", "A job document in JSON or TOML. Other options override it."),
    _option("--program", "NAME", "A program that members offer. COMMAND then holds its arguments."),
    _option("--function", "MODULE:CALLABLE", "A Python function to call for each item."),
    _flag(
        "--append-input/--no-append-input",
        "Add the input to a command with no {}. Default: with --each-line.",
    ),
    _option("--setup", "VALUE", "JSON or text for the program's set-up.", _value),
    _option("--setup-timeout", "T", "Time for a function's import and set-up. Default: 1h."),
    _option("--batch", "N", "Items a call: the function takes and returns lists.", int),
    _option("--python", "PATH", "The interpreter for --function.", _interpreter),
    _option("--with with_packages", "PACKAGE", "Run in a Python environment that has this.", multiple=True),
    _option("--requirements", "FILE", "The same for a requirements file, or a uv.lock."),
    _flag("--no-environment", "Use the members' own Python, not your active environment or a copy of it."),
    _option("--runner-key", "KEY", "Jobs with one key and --function share warm runners."),
    _option("--env", "NAME[=VALUE]", "Set a variable, or copy yours.", _variable, multiple=True),
    _flag("--export-env", "Copy your whole environment. A private fleet always does."),
    _option("--umask", "OCTAL", "The mask for files that items make. Default: yours."),
    _flag("--stdin/--no-stdin", "Send standard input to every item; or say that it is not meant for them."),
    _flag("--any-code", "Also run on members whose copy of the script differs from yours."),
    _option("--cwd", "DIR", "Where items run. Default for ad-hoc work: here.", os.path.abspath),
    _option("--send", "PATH", "A file or folder to ship; items run beside it.", multiple=True),
    _flag("--scratch", "Run in an empty scratch folder, not in this one."),
    _option("--collect", "GLOB", "Files to keep of each item. Default with --send: new ones.", multiple=True),
    _flag("--no-collect", "Keep none of the files that items leave."),
    _flag("--checkpoint", "Keep $MESHD_CHECKPOINT when an item is evicted or retried."),
    _option("--checkpoint-every", "T", "How often a changed checkpoint is saved. Default: 5m."),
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
    _option("--members --member", "NAME,...", "Allowed members.", **_MEMBERS),
    _option("--prefer", "KEY=VALUE", "A label that raises a member's score.", _pair, multiple=True),
    _option("--avoid", "KEY=VALUE", "A label that rejects a member.", _pair, multiple=True),
    _option("--gang", "N|SLICE", "Start each item on N members at once, or on a TPU slice."),
    _option("--replicas", "N", "Keep N running as a service, until it is cancelled.", int),
    _option("--strategy", "binpack|spread", "How to place replicas and models. Default: spread."),
    _option("--model", "PATH", "Serve a model. COMMAND then holds more arguments for its engine.", _model),
    _option("--engine", "llama.cpp|vllm", "Default: llama.cpp for a .gguf file, else vllm."),
    _option("--context", "N", "The model's context, in tokens.", int),
    _flag("--cpu-offload", "Let layers that do not fit a device run on the CPU."),
    _flag("--distributed", "Let the model span members."),
    _option("--utilization", "SHARE", "The share of each device that vLLM takes. Default: 0.9.", float),
    _option("--attempts", "N", "Tries an item. Default: 3, or 1 past its time or memory.", int),
    _option("--timeout", "T", "Time an attempt, such as 90s."),
    _option("--deadline", "T", "Time for the whole job."),
    _option("--grace", "T", "Time between TERM and KILL. Default: 10s."),
    _option("--priority", "N", "Higher goes first. Default: 0.", int),
    _flag(
        "--preemptible/--no-preemptible", "Items may be evicted for other work. Default: with --checkpoint."
    ),
    _option("--max-parallel", "N", "Items at a time.", int),
    _option("--max-failures", "N", "Stop when more items than this have failed.", int),
    _option("--after", "JOB,...", "Start once these are done; else be cancelled.", **_JOBS),
    _option("--after-any", "JOB,...", "Start once these have ended in any way.", **_JOBS),
    _flag("--no-overlap", "Never run one item in two places."),
    _option("--results", "all|failures|none", "Which outputs to keep. Default: all."),
    _option("--name", "TEXT", "A label for the job."),
    _option("--user", "NAME", "The fair-share account, on a bus that does not know who you are."),
    _option("--idempotency-key", "KEY", "A repeat with this key is the same job."),
    click.argument("command", nargs=-1, type=click.UNPROCESSED, shell_complete=complete_paths),
)


def _all_of(*options: Callable[[Any], Any]) -> Callable[[F], F]:
    def decorate(command: F) -> F:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


job_options = _all_of(*_ITEM_OPTIONS, *_SETTING_OPTIONS)
# A retry keeps its job's items.
retry_options = _all_of(*_SETTING_OPTIONS)


def document_from(options: dict[str, Any]) -> dict[str, Any]:
    """A new job's document: the given fields, with the checks and defaults that depend on several."""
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
        _refuse_slot_number(command)
    if (options["from_csv"] or options["from_json"]) and isinstance(command, list):
        document["inputs"] = _checked_against_placeholders(document["inputs"], command)
    return document


def fields_from(options: dict[str, Any]) -> dict[str, Any]:
    """The fields that `--file` and the other options give, and no others, so a retry can take them too."""
    given = {key: _field_value(key, value) for key, value in options.items() if value not in (None, ())}
    inputs = _inputs(given)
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
