"""`meshd serve`."""

from pathlib import Path

import click

from meshd import loading


@click.command()
@click.option("--config", type=click.Path(path_type=Path), metavar="FILE", help="The member's TOML file.")
def serve(config: Path | None) -> None:
    """Run the daemon.

    With no bus configured it starts its own on loopback, where this user's clients find it.
    """
    loading.as_daemon()
    from meshd import daemon
    from meshd.config import load_config

    daemon.serve(load_config(config))
