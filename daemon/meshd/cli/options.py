"""Options that many commands share, and the client that they lead to."""

import shlex
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import click

from meshd.cli.completion import job_ids
from meshd.cli.terminal import say

if TYPE_CHECKING:
    from meshd.client.blocking import Client
    from meshd.client.connection import Patience

F = TypeVar("F", bound=Callable[..., Any])


def _remember(context: click.Context, option: click.Parameter, value: str | None) -> None:
    if value is not None:
        context.meta[f"meshd.{option.name}"] = value


def fleet_options(command: F) -> F:
    """They may come before or after the command's name. `connect` reads them."""
    for flag, metavar, text in (
        ("--fleet-name", "NAME", "The fleet, where a bus carries several. Default: meshd."),
        ("--server", "URL", "The bus. Default: NATS_URL, then client.toml, then this user's `meshd serve`."),
    ):
        command = click.option(flag, metavar=metavar, help=text, expose_value=False, callback=_remember)(
            command
        )
    return command


def chosen_server() -> str | None:
    return click.get_current_context().meta.get("meshd.server")


def command_line(*words: object) -> str:
    """Another command to type, with the options that lead to the same fleet. A password is not repeated."""
    server, fleet = chosen_server(), click.get_current_context().meta.get("meshd.fleet_name")
    arguments = ["--server", "URL" if "@" in server else server] if server else []
    return shlex.join(["meshd", *map(str, words), *arguments, *(["--fleet-name", fleet] if fleet else [])])


def connect(notify: Callable[[str], None] = say, patience: "Patience | None" = None) -> "Client":
    from meshd.client.blocking import Client

    return Client(
        chosen_server(),
        fleet=click.get_current_context().meta.get("meshd.fleet_name"),
        patience=patience,
        notify=notify,
    )


def duration(text: str) -> float:
    from meshd_protocol.units import parse_duration

    return parse_duration(text)


def job_id(text: str) -> int:
    return _number(text, "a job id; `meshd jobs` lists them")


def _index(text: str) -> int:
    return _number(text, "an item's index")


def _number(text: str, what: str) -> int:
    if not (text.isascii() and text.isdecimal() and len(text) <= 18):
        raise ValueError(f"{text[:40]!r} is not {what}")
    return int(text)


job_argument = click.argument("job", type=job_id, shell_complete=job_ids)
index_argument = click.argument("index", type=_index, required=False)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
