"""Learns and remembers the servers that a bus has gained since a login to it was written.

So no member's or person's file needs an edit after `meshd bus grow`. The server's own list comes before TLS,
where it cannot be trusted, and so the leader is asked.
"""

import contextlib
import hashlib
from pathlib import Path

from meshd.base.state_dir import write_private
from meshd.bus.link import Link
from meshd.config.bus import BusSettings
from meshd_protocol import codec
from meshd_protocol.errors import ErrorCode, MeshdError
from meshd_protocol.subjects import Subjects


def with_known_servers(bus: BusSettings, folder: Path) -> BusSettings:
    if _may_grow(bus):
        with contextlib.suppress(OSError):
            return _with(bus, _file(bus, folder).read_text().split())
    return bus


async def learn_servers(link: Link, subjects: Subjects, bus: BusSettings, folder: Path) -> BusSettings:
    """Returns the settings with every server. Raises `unavailable` if there are more, and no leader says."""
    if not (_may_grow(bus) and link.clustered):
        return bus
    answer = codec.unpack(await link.request(subjects.api("bus"), codec.pack({})))
    if answer.get("error", {}).get("code") == ErrorCode.UNAVAILABLE:
        raise MeshdError(ErrorCode.UNAVAILABLE, answer["error"]["message"])
    if urls := answer.get("servers", []):
        link.add_servers(urls)
        _remember(_file(bus, folder), urls)
    return _with(bus, urls)


def _remember(file: Path, urls: list[str]) -> None:
    with contextlib.suppress(OSError):
        file.parent.mkdir(0o700, parents=True, exist_ok=True)
        write_private(file, "\n".join(urls))


def _may_grow(bus: BusSettings) -> bool:
    return bool(bus.ca) and len(bus.servers) == 1


def _with(bus: BusSettings, urls: list[str]) -> BusSettings:
    return bus.model_copy(update={"servers": list(dict.fromkeys([*bus.servers, *urls]))})


def _file(bus: BusSettings, folder: Path) -> Path:
    # Not by its authority alone, which may be a path, or sign for several buses.
    return folder / f"servers-{hashlib.sha256(f'{bus.servers[0]} {bus.ca}'.encode()).hexdigest()[:16]}"
