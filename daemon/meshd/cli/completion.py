"""Shell completion: the script for each shell, and the names that a fleet or a folder offers."""

import re
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import click
from click.shell_completion import CompletionItem, shell_complete

from meshd.cli.terminal import printable
from meshd_protocol.errors import MeshdError

if TYPE_CHECKING:
    from meshd.client.blocking import Client

VARIABLE = "_MESHD_COMPLETE"
_MOST = 200
# Bash pastes a completion into the command line unquoted, and names come from other users.
_PLAIN = re.compile(r"[\w.@+-]+")


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(context: click.Context, shell: str) -> int:
    """Print the completion script for a shell.

    \b
      eval "$(meshd completion bash)"    # in ~/.bashrc; the same for zsh
      meshd completion fish | source     # in ~/.config/fish/config.fish
    """
    return shell_complete(context.find_root().command, {}, "meshd", VARIABLE, f"{shell}_source")


def paths(_context: click.Context, _parameter: click.Parameter, typed: str) -> list[CompletionItem]:
    return [CompletionItem(typed, type="file")]


def job_ids(context: click.Context, _parameter: click.Parameter, typed: str) -> list[CompletionItem]:
    def current(client: "Client") -> list[tuple[str, str]]:
        from meshd.client.for_commands import current_jobs

        return [(str(job.id), f"{job.state} {job.name or job.program}") for job in current_jobs(client).jobs]

    return _offered(context, typed, current)


def member_names(context: click.Context, _parameter: click.Parameter, typed: str) -> list[CompletionItem]:
    return _offered(
        context, typed, lambda client: [(each.name, "up" if each.up else "down") for each in client.members()]
    )


def _offered(
    context: click.Context, typed: str, ask: Callable[["Client"], Iterable[tuple[str, str]]]
) -> list[CompletionItem]:
    """A fleet that does not answer at once offers nothing: somebody is waiting at the prompt."""
    from meshd.client.blocking import Client
    from meshd.client.connection import Patience

    server, fleet = context.meta.get("meshd.server"), context.meta.get("meshd.fleet_name")
    try:
        with Client(server, fleet=fleet, patience=Patience(0, 0, 0)) as client:
            rows = ask(client)
    except MeshdError:
        return []
    fitting = [(name, note) for name, note in rows if name.startswith(typed) and _PLAIN.fullmatch(name)]
    return [CompletionItem(name, help=printable(note)) for name, note in fitting[:_MOST]]
