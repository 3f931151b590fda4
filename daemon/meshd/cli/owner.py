"""The owner's controls. They talk to this machine's daemon over a local socket, not over the bus."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click

from meshd.cli.options import duration
from meshd.cli.terminal import say
from meshd_protocol.errors import ErrorCode, MeshdError, invalid

if TYPE_CHECKING:
    from meshd.member.owner.control import Answer

_SERVICE_SOCKET = "/run/meshd/control.sock"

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
    length = "until `meshd resume`" if seconds is None else _for(seconds)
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


def _reasons(answer: "Answer") -> dict[str, str | None]:
    """What the request was about, by name, and why each still takes no work."""
    member, why = str(answer.member), answer.unavailable
    if not answer.devices:
        return {member: why and f"is {why}"}
    return {
        f"{member}:{key}": f"is {kept}" if kept else why and f"{member} is {why}"
        for key, kept in answer.devices.items()
    }


def _ask_daemons(config: Path | None, **fields: object) -> list["Answer"]:
    from meshd.member.owner.control import ControlRequest, ask
    from meshd_protocol.models import validate

    request = validate(ControlRequest, fields)
    answers, silent = [], []
    for path in _sockets(config):
        try:
            answers.append(ask(path, request))
        except OSError as error:
            silent.append(f"{path} ({error.strerror or error})")
    if not answers:
        hint = "is one running?" if config else "if it has its own file, pass --config"
        raise MeshdError(ErrorCode.UNAVAILABLE, f"no daemon answers at {' or '.join(silent)}; {hint}")
    if errors := [answer.error for answer in answers if answer.error]:
        raise invalid("; ".join(errors))
    return answers


def _sockets(config: Path | None) -> Iterator[Path]:
    """The service comes first, and is not kept waiting while a configuration loads."""
    service = Path(os.environ.get("MESHD_CONTROL_SOCKET", _SERVICE_SOCKET))
    # The service's file and its state directory are closed to ordinary users.
    if not config or _closed(config):
        yield service
        if config:
            return

    from meshd.config.daemon import load_config
    from meshd.member.owner.control import SOCKET_NAME

    own = load_config(config).state_dir / SOCKET_NAME
    yield service if config and _closed(own) else own


def _closed(path: Path) -> bool:
    try:
        path.stat()
    except OSError as error:
        return isinstance(error, PermissionError)
    return not os.access(path, os.R_OK)


def _for(seconds: float) -> str:
    minutes, rest = divmod(seconds, 60)
    parts = zip((*divmod(minutes, 60), rest), "hms", strict=True)
    return "for " + "".join(f"{count:g}{unit}" for count, unit in parts if count)
