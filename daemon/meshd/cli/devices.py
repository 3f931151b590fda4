"""`meshd devices`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING

import click

from meshd.cli.options import json_option
from meshd.cli.terminal import print_table, say

if TYPE_CHECKING:
    from meshd_protocol.fleet import Device

# What only a daemon or a leader knows.
_FLEET_FIELDS = {"unavailable", "claimed_millis", "replicas"}


@click.command()
@click.option(
    "--host-root",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    metavar="DIR",
    help="Where sys/, dev/ and proc/ are read. Default: the configuration's host_root.",
)
@click.option(
    "--config",
    "config_file",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="Default: the installed one, if this user may read it.",
)
@json_option
def devices(host_root: Path | None, config_file: Path | None, as_json: bool) -> None:
    """Show this machine's accelerators, and why a probe failed.

    It needs no daemon, so it cannot tell the fleet's items from others' use.
    """
    import asyncio
    import os

    from meshd.config.daemon import load_config
    from meshd.member.devices.watch import survey_once
    from meshd.setup.units import MEMBER_FILE

    config = load_config(config_file or (MEMBER_FILE if os.access(MEMBER_FILE, os.R_OK) else None))
    survey = asyncio.run(survey_once(config.devices, host_root or config.host_root))
    if as_json:
        rows = [
            {"id": f"{config.name}:{device.key}", **device.model_dump(exclude=_FLEET_FIELDS)}
            for device in survey.devices
        ]
        print(json.dumps(rows))
    elif survey.devices:
        heading = ("DEVICE", "NAME", "MEMORY", "USED", "BUSY", "SHARE", "CAPABILITY", "HEALTH")
        print_table([heading, *(_row(config.name, device) for device in survey.devices)])
    elif not survey.errors:
        say("this machine has no accelerators")
    if survey.labels:
        say("labels: " + " ".join(f"{name}={value}" for name, value in survey.labels.items()))
    for backend, why in survey.errors.items():
        say(f"{backend}: {why}")


def _row(member: str, device: "Device") -> tuple[object, ...]:
    from meshd_protocol.units import format_size

    def size(value: int | None) -> str:
        return "unknown" if value is None else format_size(value)

    def percent(value: float | None) -> str:
        return "unknown" if value is None else f"{value:.0%}"

    remarks = ["unified"] * device.unified + [f"{size(device.reserved)} reserved"] * bool(device.reserved)
    state = "degraded" if device.healthy else "unhealthy"
    return (
        f"{member}:{device.key}",
        device.name or "unknown",
        ", ".join((size(device.memory), *remarks)),
        size(device.memory_used),
        percent(device.utilization),
        percent(device.share),
        device.compute_capability,
        f"{state}: {device.problem}" if device.problem else "ok",
    )
