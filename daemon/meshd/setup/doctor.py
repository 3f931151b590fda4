"""`meshd doctor`: what is wrong on this machine, and the fix for each thing. It changes nothing."""

import os
import pwd
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path

from meshd.bus import disk
from meshd.bus.embedded import store_in
from meshd.bus.server import durability_gap, find_server, server_version
from meshd.client.discovery import NoFleetError, find_fleet, served_bus
from meshd.config.bus import BusSettings, shown
from meshd.config.daemon import Config, load_config
from meshd.setup import reach, units
from meshd.setup.certificates import days_left
from meshd.setup.device_checks import check_devices
from meshd.setup.findings import Finding, cannot_write
from meshd.setup.installer import has_systemd, is_active
from meshd_protocol.errors import MeshdError
from meshd_protocol.limits import MIB
from meshd_protocol.units import format_size

_PATIENCE_SECONDS = 4
_OLDEST_SERVER, _ADVISED_SERVER = (2, 9, 10), (2, 10, 27)
_LITTLE_FREE_BYTES = 64 * MIB
_CERTIFICATE_NOTICE_DAYS = 90
_BUS_FIXES = {
    "authorization": "the user or password is not this fleet's; copy the file from `meshd init` again",
    "certificate": "use the host name and the ca that `meshd init` wrote, and check this machine's clock",
    "no daemon leads": "start a member that has [election] eligible = true",
}


def examine(path: Path | None, server: str | None = None, fleet: str | None = None) -> Iterator[Finding]:
    """With no `path`, the installed member if this user may read its file, and else this user's client."""
    if path is None and units.MEMBER_FILE.exists():
        yield from _services()
        if os.access(units.MEMBER_FILE, os.R_OK):
            path = units.MEMBER_FILE
        else:
            yield Finding("configuration", "warning", f"cannot read {units.MEMBER_FILE}", "use sudo")
    if path is None:
        yield from _client(server, fleet)
        return
    try:
        config = load_config(path)
    except MeshdError as error:
        yield Finding("configuration", "failed", error.message, "correct the file")
        return
    yield Finding("configuration", "ok", str(path))
    if config.bus.password and (mode := path.stat().st_mode) & stat.S_IROTH:
        detail = f"every account can read the password in {path} (mode {stat.S_IMODE(mode):o})"
        yield Finding("credentials", "failed", detail, f"chmod o= {path}")
    yield from _items(config)
    yield from _programs(config)
    yield from check_devices(config)
    yield _cgroups()
    installed_bus = path == units.MEMBER_FILE and units.BUS_FILE.exists()
    if installed_bus or not config.bus.servers:
        store = units.BUS_STORE if installed_bus else store_in(config.state_dir)
        yield from (_server(store), _disk(store))
    if config.bus.servers:
        yield from _fleet(config.fleet, config.bus, config.name)
    elif served := served_bus():
        yield from _store_use(config.fleet, served.bus)


def _services() -> Iterator[Finding]:
    for unit in ["meshd", *["meshd-bus"] * units.BUS_FILE.parent.exists()] if has_systemd() else []:
        if is_active(unit):
            yield Finding(unit + ".service", "ok", "running")
        else:
            fix = f"sudo systemctl start {unit}; if it stops again, see `journalctl -u {unit}`"
            yield Finding(unit + ".service", "failed", "not running", fix)


def _client(server: str | None, fleet: str | None) -> Iterator[Finding]:
    try:
        address = find_fleet(server, fleet)
    except NoFleetError:
        fix = "copy a fleet's client.toml to ~/.config/meshd/, or make a fleet with `meshd init`"
        yield Finding("fleet", "warning", "none is configured, so jobs run on this machine alone", fix)
        yield _server(None)
    except MeshdError as error:
        fix = "correct the file; to read the one in /etc/meshd, join the group meshd-submit"
        yield Finding("fleet", "failed", error.message, fix)
    else:
        yield from _fleet(address.fleet, address.bus, None)


def _items(config: Config) -> Iterator[Finding]:
    if user := config.run.user:
        try:
            root = pwd.getpwnam(user).pw_uid == 0
        except KeyError:
            fix = "`sudo meshd install` makes meshd-job; make any other account with useradd"
            yield Finding("run user", "failed", f"there is no account {user!r}", fix)
        else:
            if root or user == "meshd":
                fix = 'set [run] user = "meshd-job"'
                yield Finding("run user", "failed", f"{user} can read the member's credentials", fix)
            else:
                yield Finding("run user", "ok", f"items run as {user}")
    elif config.bus.password or config.bus.creds:
        detail = "items run as the daemon does, and can read its credentials"
        yield Finding("run user", "warning", detail, 'set [run] user = "meshd-job"')
    for folder in config.run.writable:
        if not folder.is_dir():
            yield Finding("writable", "failed", f"{folder} is not a folder", "make it, or mount it")
        elif user and cannot_write(user, folder):
            fix = f"setfacl -m u:{user}:rwx {folder}"
            yield Finding("writable", "failed", f"{user} cannot write to {folder}", fix)


def _programs(config: Config) -> Iterator[Finding]:
    for name, program in config.programs.items():
        binary = program.python or (program.command or program.resident or [""])[0]
        if not binary or "{" in binary:
            continue
        home = os.path.join(config.folder or "", program.cwd) if program.cwd else ""
        if found := shutil.which(os.path.join(home, binary) if "/" in binary else binary):
            yield Finding(f"program {name}", "ok", found)
        else:
            fix = f"install it, or give its full path in [programs.{name}]"
            yield Finding(f"program {name}", "failed", f"{binary} is not found", fix)


def _cgroups() -> Finding:
    try:
        controllers = Path("/sys/fs/cgroup/cgroup.controllers").read_text().split()
    except OSError:
        controllers = []
    if missing := [name for name in ("cpu", "memory") if name not in controllers]:
        detail = f"cgroup v2 has no {' or '.join(missing)} controller, so items are confined less tightly"
        return Finding("cgroups", "warning", detail, "on Linux, boot with systemd.unified_cgroup_hierarchy=1")
    return Finding("cgroups", "ok", "version 2, with the cpu and memory controllers")


def _server(store: Path | None) -> Finding:
    try:
        version = server_version(find_server())
    except MeshdError as error:
        detail, _, fix = error.message.partition("; ")
        return Finding("nats-server", "failed", detail, fix)
    name = f"version {'.'.join(map(str, version))}"
    upgrade = f"install nats-server {'.'.join(map(str, _ADVISED_SERVER))} or later"
    if version < _OLDEST_SERVER:
        return Finding("nats-server", "failed", f"{name} is too old", upgrade)
    if store and (gap := durability_gap(version, store)):
        detail, _, fix = gap.partition("; ")
        return Finding("nats-server", "warning", detail, fix)
    return Finding("nats-server", "ok", name)


def _disk(store: Path) -> Finding:
    free = disk.free_bytes(store)
    detail = f"the disk that holds {store} has {format_size(free)} free"
    if free >= _LITTLE_FREE_BYTES:
        return Finding("disk", "ok", detail)
    return Finding("disk", "failed", detail, "free some space there; the bus resumes by itself")


def _store_use(fleet: str, bus: BusSettings) -> Iterator[Finding]:
    try:
        use = reach.store_use(fleet, bus, _PATIENCE_SECONDS)
    except MeshdError as error:
        yield Finding("store", "warning", f"its use is not known: {error.message}", "run this again")
        return
    if use.nearly_full:
        yield Finding(
            "store", "warning", f"nearly full: {use}", "`meshd forget` jobs that are no longer needed"
        )
    else:
        yield Finding("store", "ok", str(use))


def _fleet(fleet: str, bus: BusSettings, member: str | None) -> Iterator[Finding]:
    if bus.ca:
        yield _certificate(bus.ca)
    try:
        members = reach.members(fleet, bus, _PATIENCE_SECONDS)
    except MeshdError as error:
        fixes = (fix for cause, fix in _BUS_FIXES.items() if cause in error.message.lower())
        otherwise = "check that the bus and a member are running, and that no firewall blocks the bus's port"
        yield Finding("fleet", "failed", error.message, next(fixes, otherwise))
        return
    up = [name for name, each in members.items() if each["up"]]
    yield Finding(
        "fleet", "ok", f"{len(up)} of {len(members)} members up on {', '.join(map(shown, bus.servers))}"
    )
    yield from _store_use(fleet, bus)
    if member in up:
        yield Finding("member", "ok", f"{member} has joined")
    elif member:
        yield Finding(
            "member", "failed", f"{member} has not joined", "start it, and see `journalctl -u meshd`"
        )


def _certificate(authority: str) -> Finding:
    try:
        days = days_left(authority if "-----BEGIN" in authority else Path(authority).read_text())
    except (OSError, ValueError):
        return Finding("certificate", "failed", "[bus] ca is no readable certificate", "copy the file again")
    if days > _CERTIFICATE_NOTICE_DAYS:
        return Finding("certificate", "ok", f"valid for {days} more days")
    detail = f"expires in {days} days" if days >= 0 else "has expired"
    fix = "run `meshd init` again, and install its files everywhere"
    return Finding("certificate", "warning" if days >= 0 else "failed", detail, fix)
