"""Options that many commands share, and the client that they lead to."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import click

from meshd.cli.completion import job_ids
from meshd.cli.terminal import say

if TYPE_CHECKING:
    from meshd.client.blocking import Client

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


def connect(notify: Callable[[str], None] = say) -> "Client":
    from meshd.client.blocking import Client

    return Client(
        chosen_server(), fleet=click.get_current_context().meta.get("meshd.fleet_name"), notify=notify
    )


def duration(text: str) -> float:
    from meshd_protocol.units import parse_duration

    return parse_duration(text)


def job_id(text: str) -> int:
    if not (text.isascii() and text.isdecimal() and len(text) <= 18):
        raise ValueError(f"{text[:40]!r} is not a job id; `meshd jobs` lists them")
    return int(text)


job_argument = click.argument("job", type=job_id, shell_complete=job_ids)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
