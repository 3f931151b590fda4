"""`meshd serve`."""

from pathlib import Path

import click

from meshd.base import startup


@click.command()
@click.option("--config", type=click.Path(path_type=Path), metavar="FILE", help="The member's TOML file.")
def serve(config: Path | None) -> None:
    """Run the daemon.

    With no bus configured it starts its own on loopback, where this user's clients find it.
    """
    startup.as_daemon()
    from meshd.config.daemon import load_config
    from meshd.serve import daemon

    daemon.serve(load_config(config))
