"""The main benchmarks on three bus hosts with TLS, across delayed links: `sudo make bench-distance`.

Each bus host, the member and the client has a namespace. The fleet runs on the files of `meshd init`.
"""

import argparse
import socket
import statistics
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from meshd import Client
from meshd.client.tokens import address_in
from tests.benchmarks.measuring import SLOTS, timed
from tests.benchmarks.sides import ARRAY_MIB, MESHD_WORK, time_runs
from tests.field.site import Host, enter_namespaces, sh
from tests.fleet.harness import MESHD, Sandbox, Service, find_server, wait_until

_ROOT = Path(__file__).parents[2]
# The work, its items, and how many runs the median is of.
_ROWS = [
    ("futures", 20_000, 3),
    ("futures", 1, 15),
    ("a command", 2000, 3),
    ("a command", 1, 15),
    ("map of a range", 2_000_000, 3),
    ("map of a list", 2_000_000, 3),
    ("map of an iterator", 2_000_000, 1),
    ("an array", ARRAY_MIB, 1),
]
# Jumbo frames, since the delay lines share the CPUs with what they measure.
_MTU = 9000


def _far_host(sandbox: Sandbox, number: int, delay: float) -> Host:
    """A round trip between two hosts passes through four of their lines."""
    host, port, near, far, bridge = (
        Host(sandbox, number),
        *(f"{kind}{number}" for kind in ("port", "near", "far", "line")),
    )
    sandbox.spawn(sys.executable, "-m", "tests.field.delay_line", near, far, delay / 4, cwd=_ROOT)
    wait_until(lambda: far in dict(socket.if_nameindex()).values(), "the delay line")
    sh("ip", "link", "add", bridge, "up", "type", "bridge")
    for device, master in ((port, bridge), (near, bridge), (far, "switch")):
        sh("ip", "link", "set", device, "mtu", _MTU, "master", master, "up")
    sh(*host.within, "ip", "link", "set", "eth0", "mtu", _MTU)
    return host


def _start(sandbox: Sandbox, host: Host, name: str, *argv: object, env: dict | None = None) -> None:
    service = Service(sandbox, name, *argv)
    service.within, service.env = host.within, env or {}
    service.start()


def measure(sandbox: Sandbox, delay: float) -> None:
    sh("ip", "link", "add", "switch", "up", "type", "bridge")
    *buses, member, laptop = (_far_host(sandbox, number, delay) for number in range(1, 6))
    files = sandbox.folder / "fleet"
    sandbox.cli("init", files, "--bus", ",".join(each.address for each in buses), "--allow-adhoc")
    for number, host in enumerate(buses, 1):
        (run := files / f"run-{number}").mkdir()
        places = files / f"bus-{number}.conf", files / f"store-{number}", run
        _start(sandbox, host, f"bus-{number}", sys.executable, "-m", "meshd.bus", find_server(), *places)
    # Only `meshd install` makes that account.
    config = files / "member.toml"
    config.write_text(config.read_text().replace('user = "meshd-job"\n', ""))
    own = {"MESHD_CONFIG_STATE_DIR": sandbox.folder / "state", "MESHD_CONFIG_CPUS": SLOTS}
    # The other hosts share its CPUs, and would be taken for its owner.
    own["MESHD_CONFIG_OWNER__POLICY"] = "off"
    _start(sandbox, member, "member", *MESHD, "serve", "--config", config, env=own)

    def output(*argv: object) -> bytes:
        child = sandbox.spawn(
            *laptop.within, *argv, cwd=_ROOT, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        )
        return child.communicate()[0].strip()

    (home := Path(sandbox.env["XDG_CONFIG_HOME"], "meshd")).mkdir()
    (home / "client.toml").write_text("[bus]" + config.read_text().partition("[bus]")[2].partition("\n[")[0])
    token = wait_until(lambda: output(*MESHD, "user", "add", "ann"), "a login").split()[-1].decode()
    sandbox.spawn(*laptop.within, sys.executable, "-m", __spec__.name, "--token", token, cwd=_ROOT).wait()


def _as_client(token: str) -> None:
    address = address_in(token)
    host, _, port = address.bus.servers[0].rpartition("/")[2].partition(":")
    trips = [timed(lambda: socket.create_connection((host, int(port))).close()) for _ in range(15)]
    print(f"  a TCP handshake: {1000 * statistics.median(trips):.1f} ms", flush=True)
    with Client(address) as client:
        for name, items, runs in _ROWS:
            with MESHD_WORK[name](client) as work:
                seconds = statistics.median(time_runs(work, items, runs))
            print(
                f"  {name}, {items:,} items: {1000 * seconds:,.1f} ms, {items / seconds:,.0f} a second",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tests.field.distance", description=__doc__)
    parser.add_argument("--ms", type=float, default=1, help="the round trip between any two hosts")
    parser.add_argument("--token", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.token:
        _as_client(args.token)
        return
    enter_namespaces()
    print(f"{args.ms:g} ms", flush=True)
    with TemporaryDirectory() as folder, Sandbox(Path(folder)) as sandbox:
        measure(sandbox, args.ms / 1000)


if __name__ == "__main__":
    main()
