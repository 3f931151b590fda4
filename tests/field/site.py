"""A fleet on machines of its own: network namespaces on a bridge, with shaped links and real small disks."""

import base64
import hashlib
import json
import os
import random
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from tests.fleet.harness import (
    Connection,
    Daemon,
    Fleet,
    Sandbox,
    Server,
    Service,
    find_server,
    merged,
    wait_until,
)

MIB = 1 << 20
# Set aside for documentation, and here only inside the namespaces.
_NETWORK = "192.0.2"


def sh(*argv: object) -> None:
    subprocess.run([*map(str, argv)], check=True)


def enter_namespaces() -> None:
    """The Makefile has made them. Nothing is touched unless that is so."""
    if os.geteuid() or len(socket.if_nameindex()) > 1:
        raise SystemExit("this makes links and mounts; run it with make, as in `sudo make test-field`")
    sh("ip", "link", "set", "lo", "up")


class Host:
    def __init__(self, sandbox: Sandbox, number: int) -> None:
        self.address, self._port = f"{_NETWORK}.{number}", f"port{number}"
        holder = sandbox.spawn("unshare", "--net", "sleep", "infinity")
        wait_until(lambda: psutil.Process(holder.pid).name() == "sleep", "a namespace")
        self.within = ("nsenter", "--target", holder.pid, "--net")
        sh("ip", "link", "add", self._port, "type", "veth", "peer", "name", "eth0", "netns", holder.pid)
        sh("ip", "link", "set", self._port, "master", "switch", "up")
        sh(*self.within, "ip", "address", "add", f"{self.address}/24", "dev", "eth0")
        for device in ("eth0", "lo"):
            sh(*self.within, "ip", "link", "set", device, "up")

    def shape(self, mbit: float) -> None:
        """In each direction, behind a queue as long as a home router's."""
        for within, device in (((), self._port), (self.within, "eth0")):
            bucket = ("rate", f"{mbit}mbit", "burst", max(4000, int(mbit * 1250)), "latency", "400ms")
            sh(*within, "tc", "qdisc", "replace", "dev", device, "root", "tbf", *bucket)

    @contextmanager
    def cut_off(self) -> Iterator[None]:
        """Its packets vanish, and neither end is told."""
        sh("ip", "link", "set", self._port, "nomaster")
        yield
        sh("ip", "link", "set", self._port, "master", "switch")

    def remove(self) -> None:
        sh("ip", "link", "delete", self._port)


class Disk:
    def __init__(self, path: Path, size: int, kind: str = "ext4") -> None:
        self.path, self._image = path, path.with_suffix(".image")
        path.mkdir()
        sh("truncate", "--size", size, self._image)
        sh(f"mkfs.{kind}", "-q", *(["-m", 0] if kind == "ext4" else []), self._image)
        sh("mount", "-o", "loop", self._image, path)

    def leave_free(self, size: int) -> None:
        """Someone else's file takes the rest."""
        with open(self.path / "filler", "ab", buffering=0) as filler:
            for step in (16 * MIB, 64 << 10, 1 << 10):
                with suppress(OSError):
                    while psutil.disk_usage(self.path).free >= size + step:
                        os.posix_fallocate(filler.fileno(), os.fstat(filler.fileno()).st_size, step)

    def make_room(self) -> None:
        (self.path / "filler").unlink()

    def copy_as_written(self) -> None:
        sh("cp", "--sparse=always", self._image, self._image.with_suffix(".copy"))

    def go_back_to_copy(self) -> None:
        sh("umount", "--lazy", self.path)
        self._image.with_suffix(".copy").replace(self._image)
        sh("mount", "-o", "loop", self._image, self.path)

    def remove(self) -> None:
        sh("umount", "--lazy", self.path)
        self._image.unlink()


class Bus(Server):
    """What `meshd-bus.service` runs."""

    def __init__(
        self, site: "Site", name: str, host: Host, disk: Disk, peers: list[Host], listen: str | None
    ) -> None:
        self.host, self.disk, self.address, self.port = host, disk, host.address, 4222
        self.url, self.store = f"nats://{host.address}:4222", disk.path / "store"
        routes = json.dumps([f"nats://{peer.address}:6222" for peer in peers])
        cluster = f'cluster {{ name: site, listen: "{host.address}:6222", routes: {routes} }}\n'
        (run := site.folder / f"{name}.run").mkdir()
        (config := site.folder / f"{name}.conf").write_text(
            f'server_name: {name}\nlisten: "{listen or host.address}:4222"\n'
            f'jetstream {{ store_dir: "{self.store}" }}\n{cluster * (len(peers) > 1)}'
        )
        command = (sys.executable, "-m", "meshd.bus", find_server(), config, self.store, run)
        Service.__init__(self, site, name, *command)
        self.within = host.within

    def kill(self) -> None:
        below = self.descendants()
        for process in below:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        super().kill()


class Site(Fleet):
    """Clients run in this process's namespace, on the switch."""

    address = f"{_NETWORK}.254"

    def __init__(
        self,
        folder: Path,
        servers: int = 1,
        disk: int = 2048 * MIB,
        kind: str = "ext4",
        listen: str | None = None,
        **config: Any,
    ):
        Sandbox.__init__(self, folder)
        sh("ip", "link", "add", "switch", "up", "type", "bridge")
        sh("ip", "address", "add", f"{self.address}/24", "dev", "switch")
        self.hosts: dict[str, Host] = {}
        self._disks: list[Disk] = []
        self.daemons = {}
        peers = [self.host(f"bus{number}") for number in range(servers)]
        self.servers = [
            Bus(self, name, host, self.disk(name, disk, kind), peers, listen)
            for name, host in self.hosts.items()
        ]
        self.bus = self.servers[0]
        self.url = self.env["NATS_URL"] = ",".join(server.url for server in self.servers)
        bus = {"servers": self.url.split(","), "replicas": servers}
        self.config = merged({"cpus": 1, "allow_adhoc": True, "owner": {"policy": "off"}, "bus": bus}, config)

    def host(self, name: str) -> Host:
        if name not in self.hosts:
            self.hosts[name] = Host(self, len(self.hosts) + 1)
        return self.hosts[name]

    def disk(self, name: str, size: int, kind: str = "ext4") -> Disk:
        self._disks.append(Disk(self.folder / f"{name}-disk", size, kind))
        return self._disks[-1]

    def add(self, label: str, **config: Any) -> Daemon:
        self.daemons[label] = daemon = Daemon(self, label, merged(self.config, config))
        daemon.env, daemon.within = {"NATS_URL": None}, self.host(label).within
        return daemon.start()

    def connect(self) -> Connection:
        server = random.choice(self.servers)
        return Connection(server.port, server.address, timeout=3)

    def upload(self, path: Path) -> str:
        data = path.read_bytes()
        sha256, step = hashlib.sha256(data).hexdigest(), MIB // 2
        for offset in range(0, len(data), step):
            piece = base64.b64encode(data[offset : offset + step]).decode()
            self.api("upload", sha256=sha256, size=len(data), offset=offset, data=piece)
        return sha256

    def cut_the_power(self) -> None:
        """Of every bus host at once. Each comes back with what had reached its disk."""
        for server in self.servers:
            for process in server.descendants():
                with suppress(psutil.NoSuchProcess):
                    process.send_signal(signal.SIGSTOP)
        for server in self.servers:
            server.disk.copy_as_written()
        for server in self.servers:
            server.kill()
            server.disk.go_back_to_copy()
        for server in self.servers:
            server.start()

    def close(self) -> None:
        for host in self.hosts.values():
            host.remove()
        sh("ip", "link", "delete", "switch")
        super().close()
        for disk in self._disks:
            disk.remove()
