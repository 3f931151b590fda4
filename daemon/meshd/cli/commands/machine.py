"""The commands for this machine: `serve`, `pause`, `resume` and `devices`. None is a client of the bus."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click

from meshd.base import tuning
from meshd.base.paths import MEMBER_FILE, service_socket
from meshd.cli.options import duration, json_option
from meshd.cli.terminal import say
from meshd_protocol.errors import ErrorCode, MeshdError, invalid

if TYPE_CHECKING:
    from meshd.member.owner.control import ControlReply

# The fields of a device that only a daemon or a leader knows.
_FLEET_FIELDS = {"unavailable", "claimed_millis", "replicas"}


@click.command()
@click.option("--config", type=click.Path(path_type=Path), metavar="FILE", help="The member's TOML file.")
def serve(config: Path | None) -> None:
    """Run the daemon.

    With no bus configured it starts its own on loopback, where this user's clients find it.
    """
    tuning.as_daemon()
    from meshd.base.started import record_start
    from meshd.config.daemon import load_config
    from meshd.serve import daemon

    if config and (folder := os.environ.get("RUNTIME_DIRECTORY")):
        record_start(Path(folder.split(":")[0]), "meshd", [config])
    daemon.serve(load_config(config))


_config_option = click.option(
    "--config",
    type=click.Path(path_type=Path, readable=False),
    metavar="FILE",
    help="The member's TOML file. Default: the installed service, and this user's `meshd serve`.",
)


_device_option = click.option(
    "--device",
    "devices",
    multiple=True,
    metavar="D",
    help="Only this device, as 0, cuda:0 or ws1:cuda:0. May be repeated.",
)


@click.command()
@click.option("--for", "seconds", type=duration, metavar="T", help="Resume after this long, like 90m.")
@_device_option
@_config_option
def pause(seconds: float | None, devices: tuple[str, ...], config: Path | None) -> None:
    """Take this machine back, or one of its devices: evict its items, and accept no more.

    The items run again elsewhere or later. The pause survives a restart.
    """
    if seconds == 0:
        raise invalid("--for must be longer than 0; `meshd resume` ends a pause")
    length = "until `meshd resume`" if seconds is None else _for_how_long(seconds)
    for answer in _ask_daemons(config, verb="pause", seconds=seconds, devices=devices):
        for name in _reasons(answer):
            say(f"{name} is paused {length}")


@click.command()
@_device_option
@_config_option
def resume(devices: tuple[str, ...], config: Path | None) -> None:
    """End every pause of this machine and its devices, or one device's."""
    for answer in _ask_daemons(config, verb="resume", devices=devices):
        for name, why in _reasons(answer).items():
            say(f"{name} is no longer paused, but {why}" if why else f"{name} is resumed")


def _reasons(answer: "ControlReply") -> dict[str, str | None]:
    """The member or the devices that the request was about, and why each still takes no work."""
    member, why = str(answer.member), answer.unavailable
    if not answer.devices:
        return {member: why and f"is {why}"}
    note = why and f"{member} is {why}"
    return {f"{member}:{key}": f"is {kept}" if kept else note for key, kept in answer.devices.items()}


def _ask_daemons(config: Path | None, **fields: object) -> list["ControlReply"]:
    """Sends a control request to this machine's daemons, over their local sockets."""
    from meshd.member.owner.control import ControlRequest, send_request
    from meshd_protocol.models import validate

    request = validate(ControlRequest, fields)
    answers, silent = [], []
    for path in _sockets(config):
        try:
            answers.append(send_request(path, request))
        except OSError as error:
            silent.append(f"{path} ({error.strerror or error})")
    if not answers:
        hint = "is one running?" if config else "if it has its own file, pass --config"
        raise MeshdError(ErrorCode.UNAVAILABLE, f"no daemon answers at {' or '.join(silent)}; {hint}")
    if errors := [answer.error for answer in answers if answer.error]:
        raise invalid("; ".join(errors))
    return answers


def _sockets(config: Path | None) -> Iterator[Path]:
    """The control sockets to try. The service's comes first, so it does not wait for a configuration."""
    service = service_socket()
    # The service's file and its state directory are closed to ordinary users.
    if not config or _forbidden(config):
        yield service
        if config:
            return

    from meshd.config.daemon import load_config
    from meshd.member.owner.control import SOCKET_NAME

    own = load_config(config).state_dir / SOCKET_NAME
    yield service if config and _forbidden(own) else own


def _forbidden(path: Path) -> bool:
    try:
        path.stat()
    except OSError as error:
        return isinstance(error, PermissionError)
    return not os.access(path, os.R_OK)


def _for_how_long(seconds: float) -> str:
    minutes, rest = divmod(seconds, 60)
    parts = zip((*divmod(minutes, 60), rest), "hms", strict=True)
    return "for " + "".join(f"{count:g}{unit}" for count, unit in parts if count)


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

    from meshd.cli.render.members import print_local_devices
    from meshd.config.daemon import load_config
    from meshd.member.devices.watch import survey_once

    config = load_config(config_file or (MEMBER_FILE if os.access(MEMBER_FILE, os.R_OK) else None))
    survey = asyncio.run(survey_once(config.devices, host_root or config.host_root))
    if as_json:
        own = {device.key: device.model_dump(exclude=_FLEET_FIELDS) for device in survey.devices}
        rows = [{"id": f"{config.name}:{key}", **fields} for key, fields in own.items()]
        print(json.dumps(rows))
    elif survey.devices:
        print_local_devices(config.name, survey.devices)
    elif not survey.errors:
        say("this machine has no accelerators")
    if survey.labels:
        say("labels: " + " ".join(f"{name}={value}" for name, value in survey.labels.items()))
    for backend, why in survey.errors.items():
        say(f"{backend}: {why}")
