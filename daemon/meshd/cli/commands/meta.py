"""The commands that describe meshd itself to other programs: `schema` and `completion`."""

import json

import click
from click.shell_completion import shell_complete

from meshd.cli.options import COMPLETION_VARIABLE


@click.command()
@click.option("--json", is_flag=True, expose_value=False, help="It is JSON in any case.")
def schema() -> None:
    """Print the JSON Schema of every message, and the error codes."""
    from meshd_protocol.schema import schema as described

    print(json.dumps(described(), indent=2))


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(context: click.Context, shell: str) -> int:
    """Print the completion script for a shell.

    \b
      eval "$(meshd completion bash)"    # in ~/.bashrc; the same for zsh
      meshd completion fish | source     # in ~/.config/fish/config.fish
    """
    return shell_complete(context.find_root().command, {}, "meshd", COMPLETION_VARIABLE, f"{shell}_source")
