"""`meshd schema`."""

import json

import click


@click.command()
@click.option("--json", is_flag=True, expose_value=False, help="It is JSON in any case.")
def schema() -> None:
    """Print the JSON Schema of every message, and the error codes."""
    from meshd_protocol.schema import schema as described

    print(json.dumps(described(), indent=2))
