"""The options that describe a job. `job_document.py` adds them up."""

import json
import os
from collections.abc import Callable
from typing import Any

import click

from meshd.cli import completion
from meshd.cli.options import F, job_id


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
    """A bare name is for the members' PATH. Links stay, since a virtual environment is made of one."""
    return os.path.abspath(text) if "/" in text else text


def _option(flags: str, metavar: str, text: str, kind: Any = str, **more: Any) -> Any:
    if metavar in ("FILE", "DIR", "PATH"):
        more["shell_complete"] = completion.paths
    return click.option(*flags.split(), metavar=metavar, help=text, type=kind, **more)


def _flag(flags: str, text: str) -> Any:
    """Left out, it is None, so that it does not override a job file."""
    return click.option(*flags.split(), help=text, is_flag=True, default=None)


_MEMBERS = {"multiple": True, "shell_complete": completion.member_names}
_JOBS = {"kind": _job_ids, "multiple": True, "shell_complete": completion.job_ids}
_ITEMS = (
    _option("--count", "N", "Items 0 to N-1.", int),
    _option("--array", "RANGES", "Items by index, such as 1-10,20-40:2."),
    _option("--each-line", "FILE", "An item for each line that is not blank; - is stdin."),
    _flag("-0 --null", "The lines of --each-line end in NUL, as from find -print0."),
    _option("--from-json", "FILE", "An item for each entry of a JSON array, or each JSON line."),
    _option("--from-csv", "FILE", "An item for each row; the first row names the {fields}."),
)
_SETTINGS = (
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
    _option("--runner-key", "KEY", "Jobs with one key and --function share warm runners."),
    _option("--env", "NAME[=VALUE]", "Set a variable, or copy yours.", _variable, multiple=True),
    _flag("--export-env", "Copy your whole environment. A private fleet always does."),
    _option("--umask", "OCTAL", "The mask for files that items make. Default: yours."),
    _flag("--stdin/--no-stdin", "Send standard input to every item; or say that it is not meant for them."),
    _flag("--any-code", "Also run on members whose copy of the script differs from yours."),
    _option("--cwd", "DIR", "Where items run. Default for ad-hoc work: here.", os.path.abspath),
    _option("--send", "PATH", "A file or folder to ship; items run beside it.", multiple=True),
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
    _option("--max-parallel", "N", "Items at a time.", int),
    _option("--max-failures", "N", "Stop when more items than this have failed.", int),
    _option("--after", "JOB,...", "Start once these are done; else be cancelled.", **_JOBS),
    _option("--after-any", "JOB,...", "Start once these have ended in any way.", **_JOBS),
    _flag("--no-overlap", "Never run one item in two places."),
    _option("--results", "all|failures|none", "Which outputs to keep. Default: all."),
    _option("--name", "TEXT", "A label for the job."),
    _option("--user", "NAME", "The fair-share account. Default: your login name."),
    _option("--idempotency-key", "KEY", "A repeat with this key is the same job."),
    click.argument("command", nargs=-1, type=click.UNPROCESSED, shell_complete=completion.paths),
)


def _all_of(*options: Callable[[Any], Any]) -> Callable[[F], F]:
    def decorate(command: F) -> F:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


job_options = _all_of(*_ITEMS, *_SETTINGS)
# A retry keeps its job's items.
retry_options = _all_of(*_SETTINGS)
