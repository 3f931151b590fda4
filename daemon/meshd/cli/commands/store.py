"""The commands that move the fleet's store: `backup`, `restore` and `bus grow`."""

import asyncio
from pathlib import Path

import click

from meshd.base.paths import MEMBER_FILE
from meshd.cli.options import chosen_fleet, chosen_server, fleet_options
from meshd.cli.terminal import say, unwind_on_signals
from meshd_protocol.errors import invalid

_file_argument = click.argument("file", type=click.Path(path_type=Path))
_config_option = click.option(
    "--config",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="The member.toml whose login to use. Default: the installed one, or this user's `meshd serve`.",
)


@click.command()
@_file_argument
@_config_option
@fleet_options
def backup(file: Path, config: Path | None) -> None:
    """Save the running fleet's jobs, results, files and people to a new file."""
    from meshd.setup.access import daemons_address
    from meshd.setup.backups import back_up
    from meshd_protocol.units import format_size

    unwind_on_signals()
    asyncio.run(back_up(daemons_address(config, chosen_server(), chosen_fleet()), file, say))
    say(f"saved {format_size(file.stat().st_size)} to {file}; it holds everyone's work and logins")


@click.command()
@_file_argument
@_config_option
@fleet_options
def restore(file: Path, config: Path | None) -> None:
    """Put a backup into a running fleet that has no jobs."""
    from meshd.setup import backups
    from meshd.setup.access import daemons_address

    count = asyncio.run(backups.restore(daemons_address(config, chosen_server(), chosen_fleet()), file, say))
    say(f"restored {count:,} job{'' if count == 1 else 's'}")


@click.group()
def bus() -> None:
    """Change the machines that run the bus."""


@bus.command()
@click.argument("names", metavar="HOST HOST", nargs=2)
@click.option("--bus-host", metavar="HOST", help="Which of the three this is, if its addresses do not tell.")
def grow(names: tuple[str, str], bus_host: str | None) -> None:
    """Have two members run the bus too, so that the fleet survives the loss of any one machine.

    Run the same command on the bus host and on both of them. If it is interrupted, run it again.
    """
    from meshd.client.discovery import Address
    from meshd.config.daemon import load_config
    from meshd.setup import installer, services
    from meshd.setup.growth import Growth, place_among
    from meshd.setup.hosts import BusHost, parse_host

    services.require_systemd_and_root("bus grow")
    if not MEMBER_FILE.exists():
        raise invalid("this machine is not a member; `sudo meshd join` it first")
    config, service = load_config(MEMBER_FILE), installer.InstalledBus()
    hosts = [BusHost.of(config.bus.servers[0]), *map(parse_host, names)]
    number = place_among(hosts, bus_host)
    if number == 1 and not service.file.exists():
        raise invalid("meshd does not run this fleet's bus, and so cannot grow it")
    growth = Growth(Address(fleet=config.fleet, bus=config.bus), hosts, service, say)
    asyncio.run(growth.lead() if number == 1 else growth.add_host(number))
    if number == 1:
        say(f"the bus runs on {', '.join(host.name for host in hosts)}; members find them by themselves")
