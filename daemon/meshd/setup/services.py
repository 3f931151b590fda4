"""Talks to systemd."""

import os
import subprocess
from pathlib import Path

import psutil

from meshd.setup.hosts import CLIENT_PORT, BusHost
from meshd_protocol.errors import ErrorCode, MeshdError, invalid

_PACKAGED = "nats-server"


def has_systemd() -> bool:
    return Path("/run/systemd/system").is_dir()


def require_systemd_and_root(command: str) -> None:
    if not has_systemd():
        raise invalid("this machine does not run systemd; start `meshd serve --config FILE` some other way")
    if os.geteuid() != 0:
        raise invalid(f"{command} needs root; run it with sudo")


def is_active(unit: str) -> bool:
    return subprocess.run(["systemctl", "is-active", "--quiet", unit]).returncode == 0


def is_enabled(unit: str) -> bool:
    return subprocess.run(["systemctl", "is-enabled", unit], capture_output=True).returncode == 0


def start(unit: str) -> None:
    """Starts a unit, now and at each boot. One that runs is restarted."""
    run("systemctl", "enable", "--quiet", unit)
    run("systemctl", "restart", unit, advice=f"; see `journalctl -u {unit}`")


def run(*argv: str, advice: str = "") -> str:
    done = subprocess.run(argv, capture_output=True, text=True)
    if done.returncode:
        why = done.stderr.strip().partition("\n")[0].rstrip(".")
        raise MeshdError(ErrorCode.INTERNAL, f"`{' '.join(argv)}` failed: {why}{advice}")
    return done.stdout.strip()


def check_port(bus: BusHost) -> None:
    """Raises if something holds the bus's port that `claim_port` would not stop."""
    if not (is_active("meshd-bus") or bus.port_is_free() or _packaged_server_is_unused(bus)):
        raise invalid(
            f"the bus needs port {bus.port}, which is in use; give its host another, as HOST:PORT, or stop "
            f"what holds it, which for the nats-server package is `sudo systemctl disable --now {_PACKAGED}`"
        )


def claim_port(bus: BusHost) -> bool:
    """Turns off the service that Debian starts with its nats-server package. Returns whether it did."""
    check_port(bus)
    if unused := _packaged_server_is_unused(bus):
        run("systemctl", "disable", "--quiet", "--now", _PACKAGED)
    return unused


def _packaged_server_is_unused(bus: BusHost) -> bool:
    """Whether that service wants the port, is as the package made it, and has no client."""
    if bus.port != CLIENT_PORT or not (is_enabled(_PACKAGED) or is_active(_PACKAGED)):
        return False
    try:
        edited = run("dpkg", "--verify", _PACKAGED)
        main = int(run("systemctl", "show", "--value", "-p", "MainPID", _PACKAGED))
    except (OSError, MeshdError):
        return False
    sockets = [each for each in psutil.net_connections("tcp") if each.laddr and each.laddr.port == bus.port]
    if any(each.status == psutil.CONN_LISTEN and each.pid != main for each in sockets):
        return False
    return "/etc/" not in edited and not any(each.status == psutil.CONN_ESTABLISHED for each in sockets)
