"""A fleet on the files of `meshd init` that other machines join, and whose bus can grow."""

import sys
import tomllib
from pathlib import Path

from meshd.bus.server import server_version
from meshd.client.discovery import Address
from meshd.config.bus import BusSettings
from meshd.setup import bus_config
from meshd.setup.growth import Growth
from meshd.setup.hosts import BusHost
from tests.fleet.harness import MESHD, Service, find_server, wait_until
from tests.fleet.people.lab import Caller, Lab
from tests.fleet.secured.secured import SecuredFleet


class LooseBus:
    """A `BusService` without systemd."""

    def __init__(self, site, number):
        self.file, self.store = site.folder / f"host{number}/bus.conf", site.files / f"store-{number}"
        self.file.parent.mkdir()
        argv = (
            sys.executable,
            "-m",
            "meshd.bus",
            find_server(),
            self.file,
            self.store,
            self.file.parent / "run",
        )
        argv[-1].mkdir()
        self.service = Service(site, f"bus-{number}", *argv)

    @property
    def running(self):
        return hasattr(self.service, "process") and self.service.running

    def check_port(self, host):
        assert self.running or host.port_is_free()

    def configure(self, text, tls):
        for name, each in tls.items():
            self.file.with_name(name).write_text(each)
        version = server_version(find_server())
        self.file.write_text(bus_config.localize(text, self.file.parent, self.store, version))

    def start(self):
        if not self.running:
            self.service.start()

    def stop(self):
        if self.running:
            self.service.stop()


class Site(SecuredFleet):
    """Its first member is `one`, on the login that members share."""

    def __init__(self, folder: Path, servers: int = 1) -> None:
        super().__init__(folder, servers)
        self.buses = [LooseBus(self, number) for number in (1, 2, 3)]
        self.hosts = [BusHost(*each) for each in self.addresses]
        self.hosts += [BusHost(f"127.0.0.{2 + n}", self.reserve_port()) for n in range(servers, 3)]

    def start(self):
        super().start()
        self.lab = Lab(self, self.daemon, self.login("member.toml"))
        self.admin = self.lab.add("admin", admin=True)
        return self

    def _server(self, number):
        text, bus = (self.files / f"bus-{number}.conf").read_text(), self.buses[number - 1]
        bus.configure(text, {name: (self.files / name).read_text() for name in bus_config.TLS_FILES})
        return bus.service

    def invite(self, *options):
        return self.admin.cli("invite", "--config", self.files / "member.toml", *options).text.strip()

    def join(self, name, token=None):
        """Starts a member with a login of its own, and waits for it."""
        file = self.folder / f"{name}.toml"
        file.unlink(missing_ok=True)
        self.cli("join", token or self.invite(), "--name", name, "--output", file)
        file.write_text(file.read_text().replace('user = "meshd-job"\n', ""))
        daemon = Service(self, name, *MESHD, "serve", "--config", file)
        own = {"MESHD_CONFIG_NAME": None, "MESHD_CONFIG_STATE_DIR": self.folder / f"{name}.state"}
        daemon.env = self.member_env | own
        daemon.start()
        wait_until(lambda: name in self.up(), f"{name} to join")
        return daemon

    def as_member(self, name) -> Caller:
        bus = BusSettings(**tomllib.loads((self.folder / f"{name}.toml").read_text())["bus"])
        return Lab(self, None, bus).daemons

    def up(self):
        return {each["name"] for each in self.admin.api("members")["members"] if each["up"] and each["cpus"]}

    def growth(self, number, said=None, hosts=None):
        address = Address(bus=self.login("member.toml"))
        return Growth(
            address, hosts or self.hosts, self.buses[number - 1], (said if said is not None else []).append
        )
