"""A fleet on loopback that runs on the files of `meshd init`, unchanged."""

import asyncio
import socket
import sys
import tomllib
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Self

from meshd.bus.link import BusMessage, Link
from meshd.config.bus import BusSettings
from tests.fleet.harness import MESHD, PATIENCE, Sandbox, Service, find_server, wait_until


class SecuredFleet(Sandbox):
    """Its commands find the fleet through the submitter's `client.toml`."""

    def __init__(self, folder: Path, servers: int, *, supervised: bool = True) -> None:
        super().__init__(folder)
        self._supervised = supervised
        self.files = folder / "fleet"
        # Not 127.0.0.1, where another test may hold the ports that the routes get.
        self.addresses = [(f"127.0.0.{2 + n}", self.reserve_port()) for n in range(servers)]
        self.daemon = Service(self, "member", *MESHD, "serve", "--config", self.files / "member.toml")
        self.daemon.env = self.member_env = {
            "MESHD_CONFIG_NAME": "one",
            "MESHD_CONFIG_STATE_DIR": folder / "state",
            "MESHD_CONFIG_OWNER__POLICY": "off",
            "MESHD_CONFIG_BUS__RESULTS_BYTES": "64MiB",
            "MESHD_CONFIG_BUS__OBJECTS_BYTES": "64MiB",
        }

    def start(self) -> Self:
        hosts = ",".join(f"{host}:{port}" for host, port in self.addresses)
        self.cli("init", self.files, "--bus", hosts, "--allow-adhoc")
        # The one change: only `meshd install` makes that account.
        member = self.files / "member.toml"
        member.write_text(member.read_text().replace('user = "meshd-job"\n', ""))
        home = Path(self.env["XDG_CONFIG_HOME"], "meshd")
        home.mkdir()
        (home / "client.toml").write_text((self.files / "client.toml").read_text())
        self.servers = [self._server(number).start() for number in range(1, len(self.addresses) + 1)]
        wait_until(lambda: all(map(_listens, self.addresses)), "the bus to listen")
        self.daemon.start()
        self.wait_for_member()
        return self

    def _server(self, number: int) -> Service:
        name, store = f"bus-{number}", self.files / f"store-{number}"
        if not self._supervised:
            return Service(self, name, find_server(), "-c", self.files / f"{name}.conf")
        (run := self.folder / f"{name}.run").mkdir()
        return Service(
            self,
            name,
            sys.executable,
            "-m",
            "meshd.bus",
            find_server(),
            self.files / f"{name}.conf",
            store,
            run,
        )

    def wait_for_member(self) -> None:
        wait_until(lambda: b'"up": true' in self.cli("members", "--json", code=None).stdout, "the member")

    def login(self, file: str) -> BusSettings:
        return BusSettings(**tomllib.loads((self.files / file).read_text())["bus"])

    @asynccontextmanager
    async def links(self) -> AsyncIterator[tuple[Link, Link]]:
        """A member's and a submitter's, to the same server, so that neither waits on a route."""
        first = {"servers": self.login("client.toml").servers[:1]}
        links = [Link(self.login(file).model_copy(update=first)) for file in ("member.toml", "client.toml")]
        try:
            for link in links:
                await link.open()
            yield links[0], links[1]
        finally:
            for link in links:
                await link.close()


async def overhear(link: Link, subject: str) -> "asyncio.Queue[BusMessage]":
    """Returns once the server knows of the subscription."""
    heard, known, inbox = asyncio.Queue[BusMessage](), asyncio.Event(), link.new_inbox()
    link.subscribe(subject, lambda message: message.subject != inbox and heard.put_nowait(message))
    link.subscribe(inbox, lambda _: known.set())
    link.publish(inbox, b"")
    await asyncio.wait_for(known.wait(), PATIENCE)
    return heard


def _listens(address: tuple[str, int]) -> bool:
    with suppress(OSError), socket.create_connection(address):
        return True
    return False
