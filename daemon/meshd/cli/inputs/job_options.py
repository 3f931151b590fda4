"""The options that describe a job, in the groups that `--help` shows."""

import json
import os
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import click

from meshd.cli.help import GroupedOption
from meshd.cli.options import F, complete_job_ids, complete_members, complete_paths, job_id


class _Option(NamedTuple):
    flags: list[str]
    settings: dict[str, Any]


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


def _job_ids(text: str) -> list[int | str]:
    return [job_id(each.strip()) for each in text.split(",")]


def _model(text: str) -> dict[str, Any]:
    if text.lstrip().startswith("{"):
        return dict(_value(text))
    return {"path": os.path.abspath(text) if os.path.exists(text) else text}


def _interpreter(text: str) -> str:
    """Makes a path absolute, but not a bare name. Links stay, since a virtual environment is made of one."""
    return os.path.abspath(text) if "/" in text else text


def _option(flags: str, metavar: str, text: str, kind: Any = str, **more: Any) -> _Option:
    if metavar in ("FILE", "DIR", "PATH"):
        more["shell_complete"] = complete_paths
    return _Option(flags.split(), {"metavar": metavar, "help": text, "type": kind, **more})


def _flag(flags: str, text: str) -> _Option:
    """A flag that is None when it is left out, so that it does not override a job file."""
    return _Option(flags.split(), {"help": text, "is_flag": True, "default": None})


_MEMBERS = {"multiple": True, "shell_complete": complete_members}
_JOBS = {"kind": _job_ids, "multiple": True, "shell_complete": complete_job_ids}
_GROUPS = {
    "What to run": (
        _flag("--shell", "COMMAND is one line for bash, in which inputs stay text."),
        _option("--function", "MODULE:CALLABLE", "A Python function to call for each item."),
        _option("--program", "NAME", "A program that members offer. COMMAND then holds its arguments."),
        _option("--file", "FILE", "A job document in JSON or TOML. Other options override it."),
        _flag(
            "--append-input/--no-append-input",
            "Add the input to a command with no {}. Default: with --each-line.",
        ),
        _option("--env", "NAME[=VALUE]", "Set a variable, or copy yours.", _variable, multiple=True),
        _flag("--export-env", "Copy your whole environment. A private fleet always does."),
        _option("--cwd", "DIR", "Where items run. Default for ad-hoc work: here.", os.path.abspath),
        _option("--umask", "OCTAL", "The mask for files that items make. Default: yours."),
        _flag(
            "--stdin/--no-stdin", "Send standard input to every item; or say that it is not meant for them."
        ),
        _flag("--any-code", "Also run on members whose copy of the script differs from yours."),
    ),
    "Items": (
        _option("--count", "N", "Items 0 to N-1.", int),
        _option("--array", "RANGES", "Items by index, such as 1-10,20-40:2."),
        _option("--each-line", "FILE", "An item for each line that is not blank; - is stdin."),
        _flag("-0 --null", "The lines of --each-line end in NUL, as from find -print0."),
        _option("--from-json", "FILE", "An item for each entry of a JSON array, or each JSON line."),
        _option("--from-csv", "FILE", "An item for each row; the first row names the {fields}."),
        _option(
            "--after-each",
            "JOB",
            "Those of JOB. Each starts when it has succeeded there, among its files.",
            job_id,
            shell_complete=complete_job_ids,
        ),
    ),
    "Files": (
        _option(
            "--send",
            "PATH",
            "A file or folder to ship; with {} or {field}, one for each item.",
            multiple=True,
        ),
        _option("--exclude", "GLOB", "What --send leaves out of a folder, as in .gitignore.", multiple=True),
        _flag("--scratch", "Run in an empty scratch folder, not in this one."),
        _option(
            "--collect", "GLOB", "Files to keep of each item. Default with --send: new ones.", multiple=True
        ),
        _flag("--no-collect", "Keep none of the files that items leave."),
        _flag("--checkpoint", "Keep $MESHD_CHECKPOINT when an item is evicted or retried."),
        _option("--checkpoint-every", "T", "How often a changed checkpoint is saved. Default: 5m."),
    ),
    "What an item needs": (
        _option("--cpus", "N", "CPUs an item. Default: 1.", float),
        _option("--memory", "SIZE", "Memory an item, such as 512MiB."),
        _option(
            "--max-memory", "SIZE", "Run an item that outgrows --memory again with twice as much, up to this."
        ),
        _option("--gpus", "N", "Devices an item, or a fraction of one.", float),
        _option("--vram", "SIZE", "Device memory an item."),
        _option("--backends --backend", "NAME,...", "Allowed backends, such as cuda.", multiple=True),
        _option("--compute-capability", "X.Y", "The lowest compute capability."),
        _option("--devices --device", "ID,...", "Allowed devices, such as ws1:cuda:0.", multiple=True),
        _option("--arch", "NAME", "The members' architecture."),
        _option("--labels --label", "KEY=VALUE", "A label that members must have.", _pair, multiple=True),
        _option("--paths --path", "PATH", "A path that members must have.", os.path.abspath, multiple=True),
    ),
    "Where and when": (
        _option("-j --max-parallel", "N", "Items at a time; 0 is no limit.", int),
        _option("--priority", "N", "Higher goes first. Default: 0.", int),
        _option("--after", "JOB,...", "Start once these are done; else be cancelled.", **_JOBS),
        _option("--after-any", "JOB,...", "Start once these have ended in any way.", **_JOBS),
        _option(
            "--gather",
            "JOB",
            "Start once JOB is done, among all its files, in a folder for each index.",
            job_id,
            shell_complete=complete_job_ids,
        ),
        _option("--members --member", "NAME,...", "Allowed members.", **_MEMBERS),
        _option("--prefer", "KEY=VALUE", "A label that raises a member's score.", _pair, multiple=True),
        _option("--avoid", "KEY=VALUE", "A label that rejects a member.", _pair, multiple=True),
        _flag(
            "--preemptible/--no-preemptible",
            "Items may be evicted for other work. Default: with --checkpoint.",
        ),
        _option("--gang", "N|SLICE", "Start each item on N members at once, or on a TPU slice."),
    ),
    "Failures": (
        _option("--attempts", "N", "Tries an item. Default: 3, or 1 past its time or memory.", int),
        _option("--max-failures", "N", "Stop when more items than this have failed.", int),
        _option("--timeout", "T", "Time an attempt, such as 90s."),
        _option("--deadline", "T", "Time for the whole job."),
        _option("--grace", "T", "Time between TERM and KILL. Default: 10s."),
        _flag("--no-overlap", "Never run one item in two places."),
    ),
    "Python": (
        _option(
            "--with with_packages", "PACKAGE", "Run in a Python environment that has this.", multiple=True
        ),
        _option("--requirements", "FILE", "The same for a requirements file, or a uv.lock."),
        _flag(
            "--no-environment", "Use the members' own Python, not your active environment or a copy of it."
        ),
        _option("--python", "PATH", "The interpreter for --function.", _interpreter),
        _option("--setup", "VALUE", "JSON or text for the program's set-up.", _value),
        _option("--setup-timeout", "T", "Time for a function's import and set-up. Default: 1h."),
        _option("--batch", "N", "Items a call: the function takes and returns lists.", int),
        _option("--runner-key", "KEY", "Jobs with one key and --function share warm runners."),
    ),
    "Services and models": (
        _option("--replicas", "N", "Keep N running as a service, until it is cancelled.", int),
        _option("--strategy", "binpack|spread", "How to place replicas and models. Default: spread."),
        _option("--idle-after", "T", "Stop the replicas after this long with no request, until the next."),
        _flag("--shared", "Let every person call the service."),
        _option(
            "--model",
            "PATH",
            "Serve a model, or hf:ORG/REPO[/FILE]. COMMAND holds more for its engine.",
            _model,
        ),
        _option("--engine", "llama.cpp|vllm", "Default: llama.cpp for a .gguf file, else vllm."),
        _option("--context", "N", "The model's context, in tokens.", int),
        _flag("--cpu-offload", "Let layers that do not fit a device run on the CPU."),
        _flag("--distributed", "Let the model span members."),
        _option("--utilization", "SHARE", "The share of each device that vLLM takes. Default: 0.9.", float),
    ),
    "The record": (
        _option("--name", "TEXT", "A name for the job, which commands take in place of its id."),
        _option("--results", "all|failures|none", "Which outputs to keep. Default: all."),
        _option("--user", "NAME", "The fair-share account, on a bus that does not know who you are."),
        _option("--idempotency-key", "KEY", "A repeat with this key is the same job."),
    ),
}


def _options(without: Collection[str]) -> Callable[[F], F]:
    """Adds COMMAND and the options, but for the groups and the flags that are named."""

    def decorate(command: F) -> F:
        command = click.argument("command", nargs=-1, type=click.UNPROCESSED, shell_complete=complete_paths)(
            command
        )
        for group in reversed(_GROUPS):
            for flags, settings in reversed(_GROUPS[group]):
                if group not in without and flags[0] not in without:
                    command = click.option(*flags, cls=GroupedOption, group=group, **settings)(command)
        return command

    return decorate


job_options = _options(())
# A retry keeps its job's items.
retry_options = _options(("Items", "--gather"))
shell_options = _options(
    (
        *(
            "Items",
            "Python",
            "Services and models",
            "--function",
            "--program",
            "--file",
            "--stdin/--no-stdin",
        ),
        *("--append-input/--no-append-input", "--checkpoint", "--checkpoint-every", "--max-memory", "-j"),
        *("--gang", "--attempts", "--max-failures", "--results", "--idempotency-key"),
    )
)
