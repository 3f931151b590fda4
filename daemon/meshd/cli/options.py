"""The options and arguments that commands share, their shell completions, and the client that they select."""

import re
import shlex
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, TypeVar

import click
from click.shell_completion import CompletionItem

from meshd.cli.terminal import printable, say
from meshd_protocol.errors import MeshdError
from meshd_protocol.hosts import LOOPBACK

if TYPE_CHECKING:
    from meshd.client.blocking import Client
    from meshd.client.connection import Patience

F = TypeVar("F", bound=Callable[..., Any])
COMPLETION_VARIABLE = "_MESHD_COMPLETE"
_MAX_COMPLETIONS = 200
# Bash pastes a completion into the command line unquoted, and names come from other users.
_SAFE_NAME = re.compile(r"[\w.@+-]+")


def _remember(context: click.Context, option: click.Parameter, value: str | None) -> None:
    if value is not None:
        context.meta[f"meshd.{option.name}"] = value


def fleet_options(command: F) -> F:
    """Adds `--server` and `--fleet-name`, which may come before or after the command's name."""
    for flag, metavar, text in (
        ("--fleet-name", "NAME", "The fleet, where a bus carries several. Default: meshd."),
        ("--server", "URL", "The bus. Default: NATS_URL, then client.toml, then this user's `meshd serve`."),
    ):
        option = click.option(flag, metavar=metavar, help=text, expose_value=False, callback=_remember)
        command = option(command)
    return command


def chosen_server() -> str | None:
    return click.get_current_context().meta.get("meshd.server")


def chosen_fleet() -> str | None:
    return click.get_current_context().meta.get("meshd.fleet_name")


def command_line(*words: object) -> str:
    """Another command to type, with the options that lead to the same fleet. A password is not repeated."""
    server, fleet = chosen_server(), chosen_fleet()
    arguments = ["--server", "URL" if "@" in server else server] if server else []
    return shlex.join(["meshd", *map(str, words), *arguments, *(["--fleet-name", fleet] if fleet else [])])


def connect(notify: Callable[[str], None] = say, patience: "Patience | None" = None) -> "Client":
    """A client of the fleet that `fleet_options` select."""
    from meshd.client.blocking import Client

    return Client(chosen_server(), fleet=chosen_fleet(), patience=patience, notify=notify)


def duration(text: str) -> float:
    from meshd_protocol.units import parse_duration

    return parse_duration(text)


def _host_and_port(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    if not (port.isascii() and port.isdecimal() and len(port) <= 5 and int(port) <= 0xFFFF):
        raise ValueError(f"{text[:40]!r} is not of the form HOST:PORT, such as 127.0.0.1:8000")
    return host.strip("[]") or LOOPBACK, int(port)


def listen_option(default: str) -> Callable[[F], F]:
    return click.option("--listen", type=_host_and_port, metavar="HOST:PORT", help=default)


def job_id(text: str) -> int | str:
    """An id, or else a name."""
    if text and not text.isdecimal():
        return text
    return _number(text, "a job's id or name; `meshd jobs` lists them")


def _index(text: str) -> int:
    return _number(text, "an item's index")


def _number(text: str, what: str) -> int:
    if not (text.isascii() and text.isdecimal() and len(text) <= 18):
        raise ValueError(f"{text[:40]!r} is not {what}")
    return int(text)


def complete_paths(_context: click.Context, _parameter: click.Parameter, typed: str) -> list[CompletionItem]:
    return [CompletionItem(typed, type="file")]


def complete_job_ids(context: click.Context, _parameter: click.Parameter, typed: str) -> list[CompletionItem]:
    def current(client: "Client") -> list[tuple[str, str]]:
        jobs = client.current_jobs().jobs
        return [(str(job.id), f"{job.state} {job.name or job.program or job.user}") for job in jobs]

    return _fleet_completions(context, typed, current)


def complete_members(context: click.Context, _parameter: click.Parameter, typed: str) -> list[CompletionItem]:
    return _fleet_completions(
        context, typed, lambda client: [(each.name, "up" if each.up else "down") for each in client.members()]
    )


def _fleet_completions(
    context: click.Context, typed: str, ask: Callable[["Client"], Iterable[tuple[str, str]]]
) -> list[CompletionItem]:
    """Completes from the names and notes that `ask` gets. A slow fleet gives none, since somebody waits."""
    from meshd.client.blocking import Client
    from meshd.client.connection import Patience

    server, fleet = context.meta.get("meshd.server"), context.meta.get("meshd.fleet_name")
    try:
        with Client(server, fleet=fleet, patience=Patience(0, 0, 0)) as client:
            rows = ask(client)
    except MeshdError:
        return []
    fitting = [(name, note) for name, note in rows if name.startswith(typed) and _SAFE_NAME.fullmatch(name)]
    return [CompletionItem(name, help=printable(note)) for name, note in fitting[:_MAX_COMPLETIONS]]


job_argument = click.argument("job", type=job_id, shell_complete=complete_job_ids)
index_argument = click.argument("index", type=_index, required=False)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
