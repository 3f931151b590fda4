"""`meshd user`, `login` and `whoami`."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from meshd.base.paths import client_files
from meshd.cli.options import F, connect, fleet_options, json_option
from meshd.cli.terminal import print_json, print_table, printable, say
from meshd_protocol.errors import invalid

if TYPE_CHECKING:
    from meshd_protocol.people import PersonView

_DEFAULT = "default"


@click.group()
def user() -> None:
    """Manage the people who may use the fleet."""


@user.command()
@click.argument("name")
@click.option("--admin", is_flag=True, help="May see every job, cordon members and manage people.")
@fleet_options
def add(name: str, admin: bool) -> None:
    """Give someone a login, and print its token.

    They give the token to `meshd login`. For someone who has a login, it prints that one's token.
    """
    with connect() as client:
        print(client.add_user(name, admin=admin))


@user.command("list")
@json_option
@fleet_options
def list_users(as_json: bool) -> None:
    """List people, with what each holds and may hold."""
    with connect() as client:
        people = client.users()
    if as_json:
        print_json([each.model_dump() for each in people])
    else:
        _print_people(people)


def _limit(flag: str, metavar: str, text: str, parse: Callable[[str], object]) -> Callable[[F], F]:
    def parsed(given: str) -> object:
        return given if given == _DEFAULT else parse(given)

    return click.option(flag, metavar=metavar, help=text, type=parsed)


@user.command("set")
@click.argument("name")
@_limit("--max-cpus", "N", "CPUs at a time. Default: no limit.", float)
@_limit("--max-gpus", "N", "Devices at a time. Default: no limit.", float)
@_limit("--max-bytes", "SIZE", "Files and results in the store. Default: a sixth of it.", str)
@_limit("--max-priority", "N", "The highest priority of their jobs. Default: 0.", int)
@click.option("--admin/--no-admin", default=None, help="Make them an administrator, or no longer one.")
@fleet_options
def set_user(name: str, **options: Any) -> None:
    """Change someone's limits.

    The value `default` puts a limit back. Items that run already go on.
    """
    changes = {
        key: None if value == _DEFAULT else value for key, value in options.items() if value is not None
    }
    if not changes:
        raise invalid(
            "nothing to change: give --max-cpus, --max-gpus, --max-bytes, --max-priority or --admin"
        )
    with connect() as client:
        _print_people([client.set_user(name, **changes)])


@user.command()
@click.argument("name")
@fleet_options
def remove(name: str) -> None:
    """End someone's login, and cancel their open jobs.

    What they have stored stays for its retention, and is theirs again if they are added again.
    """
    with connect() as client:
        cancelled = client.remove_user(name)
    say(f"removed {name}" + (f", and cancelled {cancelled:,} of their jobs" if cancelled else ""))


@click.command()
@click.argument("token")
def login(token: str) -> None:
    """Use the fleet as the person that a token is for.

    With -, it reads the token from stdin, which keeps it out of the process list and the shell's history.
    """
    from meshd.client import tokens
    from meshd.client.blocking import Client

    address, path = tokens.address_in(tokens.given(token)), client_files()[0]
    with Client(address) as client:
        name = client.whoami().user
    if moved := tokens.save(address, path):
        say(f"the login that was there is now in {moved}")
    say(f"logged in as {name}; the login is in {path}")


@click.command()
@click.option("--token", is_flag=True, help="Print your login token, for `meshd login` on another machine.")
@json_option
@fleet_options
def whoami(token: bool, as_json: bool) -> None:
    """Print who the fleet takes you for."""
    from meshd.client.discovery import login_name

    with connect() as client:
        me = client.whoami()
        if token:
            print(client.token())
        elif as_json:
            print_json(me.model_dump())
        else:
            print(printable(me.user or login_name() or "nobody"))
    if me.user is None and not as_json:
        say("the bus has not verified that name: with this login, you may do everything")


def _print_people(people: list["PersonView"]) -> None:
    from meshd_protocol.units import format_size

    def of(held: str, limit: str | None) -> str:
        return held if limit is None else f"{held} of {limit}"

    rows: list[tuple[object, ...]] = [("USER", "ROLE", "CPUS", "GPUS", "STORED", "MAX PRIORITY")]
    for each in people:
        cpus, gpus = (None if limit is None else f"{limit:g}" for limit in (each.max_cpus, each.max_gpus))
        stored = of(
            format_size(each.stored_bytes), None if each.max_bytes is None else format_size(each.max_bytes)
        )
        held = of(f"{each.cpus:g}", cpus), of(f"{each.gpus:g}", gpus), stored
        rows.append((each.user, "admin" if each.admin else "user", *held, each.max_priority))
    print_table(rows)
