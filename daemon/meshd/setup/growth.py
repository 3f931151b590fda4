"""`meshd bus grow`: from one bus host to three. The same command runs on each.

A single server's store cannot become one of a cluster's, so the streams are copied into a new cluster:

1. The two new hosts get their files from the first, over the bus, and start empty servers.
2. The first closes their store, so that no daemon will take it for an empty fleet.
3. It closes its own, and saves the streams to a file. Up to here, a failure reopens it as it was.
4. It writes its new configuration. From here on, running the command again carries on.
5. It joins the cluster, loads the file, waits until each host has every message, and reopens the store.
"""

import asyncio
import contextlib
import json
import shutil
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, TypeVar

from meshd.base.state_dir import write_private
from meshd.bus import accounts, disk
from meshd.bus.link import BusError, BusMessage, Link
from meshd.bus.server import LOGINS_FILE, find_server, server_version
from meshd.client.async_client import AsyncClient
from meshd.client.discovery import Address
from meshd.setup import backup_file, bus_config
from meshd.setup.access import await_leader, open_store
from meshd.setup.fleet_files import issue
from meshd.setup.founding import founding_server
from meshd.setup.hosts import BusHost
from meshd.store.streams import Store
from meshd_protocol import codec
from meshd_protocol.errors import MeshdError, invalid
from meshd_protocol.hosts import is_loopback
from meshd_protocol.limits import MIB
from meshd_protocol.models import WireModel
from meshd_protocol.subjects import Subjects, is_inbox
from meshd_protocol.units import format_size

T = TypeVar("T")
_COMMAND = "meshd bus grow"
_RETRY_SECONDS = 0.25
# For a cluster to form, once all of its servers run.
_FORMING_SECONDS = 60
_SPARE_BYTES = 64 * MIB
# From this version on, servers with empty stores elect nobody until every one of them has voted.
_ALL_FOUND_SINCE = (2, 12)


class BusService(Protocol):
    """This machine's bus server, which may not exist yet."""

    file: Path
    store: Path

    def check_port(self, host: BusHost) -> None: ...

    def configure(self, text: str, tls: Mapping[str, str]) -> None:
        """Writes the files. `file` changes last, and at once."""

    def start(self) -> None:
        """Does nothing if it runs."""

    def stop(self) -> None: ...


class _Application(WireModel):
    """What a new host tells the first. `number` is its place among `urls`, from 1."""

    urls: list[str]
    number: int
    version: list[int]
    free_bytes: int


class _HostFiles(WireModel):
    refusal: str | None = None
    configuration: str = ""
    tls: dict[str, str] = {}
    logins: str = ""


@dataclass(eq=False)
class Growth:
    # Under this member's login.
    _address: Address
    _hosts: Sequence[BusHost]
    _service: BusService
    _say: Callable[[str], None]

    def __post_init__(self) -> None:
        self._urls = [host.url for host in self._hosts]
        self._subject = Subjects(self._address.fleet).growth
        self._work = self._service.store / "growing"
        self._saved = self._work / "streams.zip"

    async def add_host(self, number: int) -> None:
        """Makes this machine the second or the third host."""
        service, host = self._service, self._hosts[number - 1]
        if self._configured_urls() != self._urls:
            streams = {path.name for path in service.store.glob("jetstream/*/streams/*")}
            if streams - {f"{self._address.fleet}_CLOSED"}:
                raise invalid(f"{service.store} holds a bus's jobs; move it away to make this a new host")
            self._check_ports(host)
            files = await self._fetch_files(number)
            service.stop()
            shutil.rmtree(service.store / "jetstream", ignore_errors=True)
            service.store.mkdir(0o700, parents=True, exist_ok=True)
            write_private(service.store / LOGINS_FILE, files.logins)
            service.configure(files.configuration, files.tls)
        service.start()
        self._say(f"this machine's bus server runs; the command on {self._hosts[0].name} does the rest")

    async def lead(self) -> None:
        """Runs on the first host."""
        service = self._service
        if urls := self._configured_urls():
            if urls != self._urls:
                raise invalid(f"the bus has three hosts already: {', '.join(urls)}")
        else:
            await self._prepare_cluster()
            await self._save_and_switch()
        if disk.store_kind(service.store) == "one":
            service.stop()
            (service.store / "jetstream").rename(self._work / "single")
        service.start()
        if self._saved.exists():
            await self._load()
        # The file first, so that it is never there without the note that it was loaded.
        self._saved.unlink(missing_ok=True)
        shutil.rmtree(self._work, ignore_errors=True)
        await await_leader(self._address)

    def _configured_urls(self) -> list[str]:
        file = self._service.file
        return accounts.server_urls(file.read_text(encoding="utf-8")) if file.exists() else []

    def _check_ports(self, host: BusHost) -> None:
        self._service.check_port(host)
        if not self._configured_urls() and not BusHost(host.name, host.route_port).port_is_free():
            raise invalid(f"the bus hosts need port {host.route_port} to reach each other, and it is in use")

    async def _fetch_files(self, number: int) -> _HostFiles:
        version, free = list(server_version(find_server())), disk.free_bytes(self._service.store)
        application = codec.encode(
            _Application(urls=self._urls, number=number, version=version, free_bytes=free)
        )
        async with open_store(self._through(0)) as store:
            if store.link.clustered:
                raise invalid("the bus has three hosts already")
            waiting = f"waiting for the same command on {self._hosts[0].name}"
            answer = await self._repeat(lambda: store.link.request(self._subject, application), waiting)
        if (files := codec.decode(_HostFiles, answer)).refusal:
            raise invalid(files.refusal)
        return files

    async def _prepare_cluster(self) -> None:
        """Checks everything, and returns once the two new servers run, with a closed store."""
        service = self._service
        text = service.file.read_text(encoding="utf-8")
        if not accounts.members_login(text) or accounts.is_clustered(text):
            raise invalid(f"{service.file} is not a single server's as `meshd init` writes it")
        self._check_ports(self._hosts[0])
        service.start()
        async with open_store(self._through(0)) as store:
            if (command := await store.closed_for()) not in (None, _COMMAND):
                raise invalid(f"the store is closed for `{command}`; finish that first")
            await store.reopen()
            self._saved.unlink(missing_ok=True)
            await self._check_members()
            stored = sum(each.used for each in await store.use())
            # The file, the server's copy of it, and the streams.
            if why := _lack_of_room(self._hosts[0], disk.free_bytes(service.store), 3 * stored):
                raise invalid(why)
            tls = self._tls(text)
            store.link.subscribe(
                self._subject, lambda each: self._answer(store.link, each, text, tls, stored)
            )
            for place in (1, 2):
                await self._await_host(place)
        if server_version(find_server()) >= _ALL_FOUND_SINCE:
            async with founding_server(text, self._hosts, tls, self._work / "founder", self._say):
                await self._within_forming("the three hosts cannot reach each other", self._ask_new_store)
        await self._within_forming("the new hosts cannot reach each other", self._close_new_store)

    async def _check_members(self) -> None:
        async with AsyncClient(self._address) as client:
            members = await client.members()
        if old := [each.name for each in members if each.up and each.unknown_fields]:
            raise invalid(f"{', '.join(old)} would not find the new hosts; upgrade meshd there first")

    def _tls(self, text: str) -> dict[str, str]:
        """The same hosts get the same certificates again, since one may have them already."""
        plan = self._work / "routes.json"
        if not plan.exists() or json.loads(plan.read_text())["urls"] != self._urls:
            self._work.mkdir(0o700, exist_ok=True)
            files = issue(self._hosts).as_files(bus_config.ROUTE_FILES)
            write_private(plan, json.dumps({"urls": self._urls, "files": files}))
        own = {name: self._service.file.with_name(name).read_text() for name in bus_config.tls_files(text)}
        return own | dict(json.loads(plan.read_text())["files"])

    def _answer(self, link: Link, message: BusMessage, text: str, tls: dict[str, str], stored: int) -> None:
        application = codec.decode(_Application, message.data)
        if refusal := self._refusal(application, stored):
            self._say(refusal)
            files = _HostFiles(refusal=refusal)
        else:
            logins = self._service.store / LOGINS_FILE
            files = _HostFiles(
                configuration=bus_config.grown(text, self._hosts, application.number),
                tls=tls,
                logins=logins.read_text() if logins.exists() else "{}",
            )
        if is_inbox(message.reply):
            link.publish(message.reply, codec.encode(files))

    def _refusal(self, application: _Application, stored: int) -> str | None:
        if application.urls != self._urls or application.number not in (2, 3):
            names = " ".join(host.url.removeprefix("tls://") for host in self._hosts[1:])
            return f"a machine names other hosts than the first does; run `sudo {_COMMAND} {names}` on each"
        host, version = self._hosts[application.number - 1], list(server_version(find_server()))
        if application.version[:2] != version[:2]:
            theirs, ours = (".".join(map(str, each)) for each in (application.version, version))
            return f"{host.name} has nats-server {theirs}, and {self._hosts[0].name} {ours}; install the same"
        return _lack_of_room(host, application.free_bytes, 2 * stored)

    async def _await_host(self, place: int) -> None:
        host = self._hosts[place]

        async def reach() -> None:
            async with open_store(self._through(place)):
                try:
                    _, writer = await asyncio.wait_for(asyncio.open_connection(host.name, host.route_port), 2)
                except OSError:
                    raise BusError(f"port {host.route_port} of {host.name} is out of reach") from None
                writer.close()

        ports = f"whose ports {host.port} and {host.route_port} have to be open"
        await self._repeat(reach, f"waiting for the same command on {host.name}, {ports}")

    async def _ask_new_store(self) -> None:
        async with open_store(self._through(1)) as store:
            await store.closed_for()

    async def _close_new_store(self) -> None:
        async with open_store(self._through(1)) as store:
            await store.close(_COMMAND)

    async def _save_and_switch(self) -> None:
        self._say("copying the store; running items go on, and requests wait")
        text = self._service.file.read_text(encoding="utf-8")
        async with open_store(self._through(0)) as store:
            try:
                await store.close(_COMMAND)
                with backup_file.writing(self._saved, self._address.fleet) as backup:
                    for stream in store.streams:
                        await backup.add(stream)
                    await _check_unchanged(store, backup.manifest)
                backup_file.verified(self._saved, store)
                self._service.configure(bus_config.grown(text, self._hosts, 1), self._tls(text))
            finally:
                if not self._configured_urls():
                    await store.reopen()

    async def _load(self) -> None:
        async def load() -> None:
            async with open_store(self._through(0)) as store:
                if not (loaded := self._work / "loaded").exists():
                    await store.close(_COMMAND)
                    manifest = backup_file.verified(self._saved, store)
                    await backup_file.replace_streams(store, self._saved, manifest, len(self._hosts))
                    await _check_unchanged(store, manifest)
                    # Before any new job can come, which loading again would lose.
                    write_private(loaded, "")
                if await store.closed_for() == _COMMAND:
                    await store.reopen()

        await self._within_forming("the three hosts do not work together", load)

    def _through(self, place: int) -> Address:
        bus = self._address.bus.model_copy(update={"servers": [self._urls[place]]})
        return self._address.model_copy(update={"bus": bus})

    async def _repeat(self, step: Callable[[], Awaitable[T]], waiting: str | None) -> T:
        while True:
            with contextlib.suppress(BusError):
                return await step()
            if waiting:
                self._say(waiting)
                waiting = None
            await asyncio.sleep(_RETRY_SECONDS)

    async def _within_forming(self, failure: str, step: Callable[[], Awaitable[None]]) -> None:
        clock = asyncio.get_running_loop().time
        give_up = clock() + _FORMING_SECONDS
        while True:
            try:
                return await step()
            except BusError as error:
                if clock() > give_up:
                    fix = "see `journalctl -u meshd-bus` on each, and run this again"
                    raise MeshdError(error.code, f"{failure} ({error}); {fix}") from None
            await asyncio.sleep(_RETRY_SECONDS)


def place_among(hosts: Sequence[BusHost], named: str | None) -> int:
    """Which of the hosts this machine is, from 1."""
    names = ", ".join(host.name for host in hosts)
    if len({host.name for host in hosts}) < len(hosts):
        raise invalid(f"the three hosts have to differ, and would be {names}")
    if is_loopback(hosts[0].name) and not all(is_loopback(host.name) for host in hosts):
        raise invalid(
            f"no other machine can reach the bus at {hosts[0].name}; `meshd backup` it into a new fleet"
        )
    here = [host for host in hosts if (host.name == named.lower() if named else host.is_this_machine())]
    if len(here) != 1:
        raise invalid(f"run this on each of {names}; if this is one of them, say which with --bus-host")
    return hosts.index(here[0]) + 1


def _lack_of_room(host: BusHost, free: int, needed: int) -> str | None:
    if free >= needed + _SPARE_BYTES:
        return None
    sizes = f"needs {format_size(needed + _SPARE_BYTES)} on its disk, which has {format_size(free)} free"
    return f"{host.name} {sizes}; free some, or `meshd forget` jobs"


async def _check_unchanged(store: Store, manifest: backup_file.BackupManifest) -> None:
    for stream in store.streams:
        state, saved = (await stream.info())["state"], manifest.streams[stream.role]
        if (state["messages"], state["last_seq"]) != (saved["messages"], saved["last_seq"]):
            raise BusError(f"the {stream.role} stream differs from its copy; run this again")
