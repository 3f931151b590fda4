"""`meshd doctor`: finds what is wrong on this machine, and names the fix for each. It changes nothing."""

import asyncio
import grp
import os
import pwd
import re
import shutil
import socket
import stat
import subprocess
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from meshd.base.paths import MEMBER_FILE, user_state
from meshd.base.started import CODE, changed_since_start
from meshd.bus import disk
from meshd.bus.embedded import store_in
from meshd.bus.known_servers import with_known_servers
from meshd.bus.link import Link
from meshd.bus.server import durability_gap, find_server, server_version
from meshd.client.blocking import Client
from meshd.client.connection import Patience
from meshd.client.discovery import HOW_TO_LOG_IN, Address, NoFleetError, find_fleet, served_bus
from meshd.config.bus import BusSettings, shown
from meshd.config.daemon import Config, load_config
from meshd.member.devices.watch import survey_once
from meshd.member.owner.sensors import desktops
from meshd.setup import layout
from meshd.setup.access import address_of
from meshd.setup.fleet_files import days_left
from meshd.setup.services import has_systemd, is_active
from meshd_protocol.errors import MeshdError
from meshd_protocol.fleet import Device, MemberView
from meshd_protocol.hosts import is_loopback
from meshd_protocol.limits import MIB
from meshd_protocol.units import format_size

_PATIENCE = Patience(4, 4)
_MIN_SERVER, _ADVISED_SERVER = (2, 9, 10), (2, 10, 27)
_REACH_SECONDS = 2
_MIN_FREE_BYTES = 64 * MIB
_CERTIFICATE_NOTICE_DAYS = 90
_INSTALL = f"sudo meshd install {MEMBER_FILE}"
_BUS_FIXES = {
    "authorization": "the fleet does not know this login; get a token for `meshd join` or `meshd login`",
    "certificate": "use the ca that `meshd init` wrote, and check this machine's clock",
    "no daemon leads": "start a member that has [election] eligible = true",
}
_PROBE_FIXES = {
    "cuda": "check that `nvidia-smi` works; after an upgrade of the driver, reboot",
    "rocm": "check that `rocminfo` works",
    "npu": "check that `npu-smi info` and `npu-smi info -m` work, and the adapters' mapping",
    "musa": "check that `mthreads-gmi` works",
    "mps": "check that `system_profiler SPDisplaysDataType -json` works",
    "tpu": "give the daemon TPU_ACCELERATOR_TYPE, TPU_NAME and TPU_WORKER_ID, or [devices] tpu_metadata_url",
}
_HEALTH_FIXES = {
    "adapters": "see `ip link`, and check the names in the mapping",
    "RoCE": "check its cable, unless its work never spans machines",
}
# Under dev/, what a program must open to use a device.
_DEVICE_FILES = {
    "cuda": ("nvidiactl", "nvidia[0-9]*", "nvidia-uvm"),
    "rocm": ("kfd", "dri/renderD*"),
    "npu": ("davinci*", "devmm_svm", "hisi_hdc"),
    "musa": ("mtgpu*",),
    "tpu": ("accel[0-9]*", "vfio/[0-9]*"),
}


@dataclass(frozen=True)
class Finding:
    check: str
    state: Literal["ok", "warning", "failed"]
    detail: str
    fix: str | None = None


def examine(path: Path | None, server: str | None = None, fleet: str | None = None) -> Iterator[Finding]:
    """Run the checks. With no `path`, check the installed member if its file is readable, else the client."""
    if path is None and MEMBER_FILE.exists():
        if has_systemd():
            yield from _check_services()
        if os.access(MEMBER_FILE, os.R_OK):
            path = MEMBER_FILE
        else:
            yield Finding("configuration", "warning", f"cannot read {MEMBER_FILE}", "use sudo")
    if path is None:
        yield from _check_client(server, fleet)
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
    yield from _check_run_settings(config)
    yield from _check_programs(config)
    yield from _check_devices(config)
    yield from _check_desktops(config)
    yield _check_cgroups()
    installed_bus = path == MEMBER_FILE and layout.BUS_FILE.exists()
    if installed_bus or not config.bus.servers:
        store = layout.BUS_STORE if installed_bus else store_in(config.state_dir)
        yield from (_check_server(store), _check_disk(store))
    for file in sorted(layout.BUS_FILE.parent.glob("*.pem")) if installed_bus else ():
        if (finding := _check_certificate(str(file), file.name)).state != "ok":
            yield finding
    if config.bus.servers:
        yield from _check_fleet(config.fleet, address_of(config).bus, config.name)
    elif served := served_bus():
        yield from _check_store(config.fleet, served.bus)


def _check_services() -> Iterator[Finding]:
    for unit in ("meshd", "meshd-bus") if layout.BUS_FILE.parent.exists() else ("meshd",):
        if is_active(unit):
            yield _check_age(unit)
        else:
            fix = f"sudo systemctl start {unit}; if it stops again, see `journalctl -u {unit}`"
            yield Finding(unit + ".service", "failed", "not running", fix)


def _check_age(unit: str) -> Finding:
    changed = []
    # Only root can look into the bus's folder, or read the member's file.
    with suppress(PermissionError):
        changed = changed_since_start(layout.RUN_FOLDERS[unit])
    if CODE in changed or (changed and os.geteuid() == 0):
        what = "the meshd package" if CODE in changed else changed[0]
        return Finding(f"{unit}.service", "warning", f"running, but older than {what}", _INSTALL)
    return Finding(f"{unit}.service", "ok", "running")


def _check_client(server: str | None, fleet: str | None) -> Iterator[Finding]:
    try:
        address = find_fleet(server, fleet)
    except NoFleetError:
        fix = HOW_TO_LOG_IN
        if (server_finding := _check_server(None)).state == "ok":
            yield Finding("fleet", "warning", "none is configured, so jobs run on this machine alone", fix)
            yield server_finding
        else:
            yield Finding("fleet", "failed", "you have no login to a fleet", fix)
            detail = f"{server_finding.detail}, which only a fleet on this machine needs"
            yield Finding("nats-server", "warning", detail, server_finding.fix)
    except MeshdError as error:
        fix = "join the group meshd-submit on a member, or get a token for `meshd login`"
        yield Finding("fleet", "failed", error.message, fix)
    else:
        yield from _check_fleet(address.fleet, with_known_servers(address.bus, user_state()), None)


def _check_run_settings(config: Config) -> Iterator[Finding]:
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
                yield Finding("run user", "ok", _who_runs(config))
    elif config.bus.password or config.bus.creds:
        detail = "items run as the daemon does, and can read its credentials"
        yield Finding("run user", "warning", detail, 'set [run] user = "meshd-job"')
    for folder in config.run.writable:
        if not folder.is_dir():
            yield Finding("writable", "failed", f"{folder} is not a folder", "make it, or mount it")
        elif user and _cannot_write(user, folder):
            fix = f"setfacl -m u:{user}:rwx {folder}"
            yield Finding("writable", "failed", f"{user} cannot write to {folder}", fix)


def _who_runs(config: Config) -> str:
    accounts = "their own accounts" if config.run.as_submitter else "private accounts"
    return f"people's items run under {accounts}, and the shared login's as {config.run.user}"


def _check_programs(config: Config) -> Iterator[Finding]:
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


def _check_desktops(config: Config) -> Iterator[Finding]:
    with suppress(OSError):
        for session in (
            desktops(config.host_root) if config.owner.policy != "off" and config.owner.idle_after else ()
        ):
            if found := re.search(
                r"(?im)^DESKTOP=.*(KDE|plasma|COSMIC)", session.read_text(errors="replace")
            ):
                detail = (
                    f"{found[1]} never says that it is idle, so the owner counts as present until it locks"
                )
                yield Finding(
                    "desktop", "warning", detail, "have the screen lock itself, or set [owner] idle_after = 0"
                )


def _check_cgroups() -> Finding:
    try:
        controllers = Path("/sys/fs/cgroup/cgroup.controllers").read_text().split()
    except OSError:
        controllers = []
    if missing := [name for name in ("cpu", "memory") if name not in controllers]:
        detail = f"cgroup v2 has no {' or '.join(missing)} controller, so items are confined less tightly"
        return Finding("cgroups", "warning", detail, "on Linux, boot with systemd.unified_cgroup_hierarchy=1")
    return Finding("cgroups", "ok", "version 2, with the cpu and memory controllers")


def _check_server(store: Path | None) -> Finding:
    try:
        version = server_version(find_server())
    except MeshdError as error:
        detail, _, fix = error.message.partition("; ")
        return Finding("nats-server", "failed", detail, fix)
    name = f"version {'.'.join(map(str, version))}"
    upgrade = f"install nats-server {'.'.join(map(str, _ADVISED_SERVER))} or later"
    if version < _MIN_SERVER:
        return Finding("nats-server", "failed", f"{name} is too old", upgrade)
    if store and (gap := durability_gap(version, store)):
        detail, _, fix = gap.partition("; ")
        return Finding("nats-server", "warning", detail, fix)
    return Finding("nats-server", "ok", name)


def _check_disk(store: Path) -> Finding:
    free = disk.free_bytes(store)
    detail = f"the disk that holds {store} has {format_size(free)} free"
    if free >= _MIN_FREE_BYTES:
        return Finding("disk", "ok", detail)
    return Finding("disk", "failed", detail, "free some space there; the bus resumes by itself")


def _check_store(fleet: str, bus: BusSettings) -> Iterator[Finding]:
    try:
        with Client(Address(fleet=fleet, bus=bus), patience=_PATIENCE) as client:
            use = client.store_use()
    except MeshdError as error:
        yield Finding("store", "warning", f"its use is not known: {error.message}", "run this again")
        return
    if use.nearly_full:
        fix = "`meshd forget` jobs that are no longer needed"
        yield Finding("store", "warning", f"nearly full: {use}", fix)
    else:
        yield Finding("store", "ok", str(use))


def _check_fleet(fleet: str, bus: BusSettings, member: str | None) -> Iterator[Finding]:
    if bus.ca:
        yield _check_certificate(bus.ca, "certificate")
    if len(bus.servers) > 1:
        yield from asyncio.run(_check_servers(bus))
    try:
        with Client(Address(fleet=fleet, bus=bus), patience=_PATIENCE) as client:
            members = client.members()
    except MeshdError as error:
        fixes = (fix for cause, fix in _BUS_FIXES.items() if cause in error.message.lower())
        otherwise = "check that the bus and a member are running, and that no firewall blocks the bus's port"
        yield Finding("fleet", "failed", error.message, next(fixes, otherwise))
        return
    up = [each.name for each in members if each.up]
    servers = ", ".join(map(shown, bus.servers))
    yield Finding("fleet", "ok", f"{len(up)} of {len(members)} members up on {servers}")
    yield from _check_store(fleet, bus)
    yield from _check_addresses([each for each in members if each.up])
    if member in up:
        yield Finding("member", "ok", f"{member} has joined")
    elif member:
        fix = "start it, and see `journalctl -u meshd`"
        yield Finding("member", "failed", f"{member} has not joined", fix)


async def _check_servers(bus: BusSettings) -> list[Finding]:
    async def check(url: str) -> Finding:
        link = Link(bus.model_copy(update={"servers": [url]}))
        try:
            await link.open()
        except MeshdError as error:
            fix = "on that host, run `sudo meshd doctor`; the fleet stops if a second server is lost"
            return Finding("bus server", "failed", error.message, fix)
        await link.close()
        return Finding("bus server", "ok", shown(url))

    return await asyncio.gather(*map(check, bus.servers))


def _check_addresses(members: list[MemberView]) -> Iterator[Finding]:
    """Gangs and services need each member to be reached at its address."""
    addresses = {each.name: each.address for each in members if each.address}
    outward = {name: address for name, address in addresses.items() if not is_loopback(address)}
    fix = "set `address` in its configuration to one that the others reach"
    for name in sorted(addresses.keys() - outward.keys()) if outward else ():
        yield Finding(f"address of {name}", "failed", f"{addresses[name]} leads each machine to itself", fix)
    with ThreadPoolExecutor(32) as pool:
        for name, why in zip(outward, pool.map(_why_unreachable, outward.values()), strict=True):
            if why:
                detail = f"{outward[name]} cannot be reached from here: {why}"
                yield Finding(f"address of {name}", "warning", detail, f"{fix}, and open its `ports`")


def _why_unreachable(address: str) -> str | None:
    try:
        socket.create_connection((address, Config.model_fields["ports"].default[0]), _REACH_SECONDS).close()
    except ConnectionRefusedError:
        # The machine itself has answered.
        return None
    except OSError as error:
        return error.strerror or "no answer"
    return None


def _check_certificate(pem: str, check: str) -> Finding:
    """`pem` is the certificate, or its path."""
    try:
        days = days_left(pem if "-----BEGIN" in pem else Path(pem).read_text())
    except (OSError, ValueError):
        return Finding(check, "failed", "it is no readable certificate", "copy the file again")
    if days > _CERTIFICATE_NOTICE_DAYS:
        return Finding(check, "ok", f"valid for {days} more days")
    detail = f"expires in {days} days" if days >= 0 else "has expired"
    fix = "on each machine, move /etc/meshd away; then `sudo meshd init` on the bus host, and join the others"
    return Finding(check, "warning" if days >= 0 else "failed", detail, fix)


def _check_devices(config: Config) -> Iterator[Finding]:
    """Check the accelerators. A machine that has none gets no finding."""
    survey = asyncio.run(survey_once(config.devices, config.host_root))
    backends = list(dict.fromkeys(device.backend for device in survey.devices))
    for backend, why in survey.errors.items():
        if backend in backends:
            yield Finding(f"{backend} probe", "warning", why, _PROBE_FIXES[backend])
        else:
            fix = f"{_PROBE_FIXES[backend]}; or leave {backend} out of [devices] backends"
            yield Finding(f"{backend} probe", "failed", why, fix)
    yield from map(_check_health, survey.devices)
    for backend in backends:
        yield from _check_access(backend, config.host_root / "dev", config.run.user)
    keys = {device.key for device in survey.devices}
    named = [f"npu:{index}" for index in config.devices.adapters]
    named += [*config.devices.include, *config.devices.vulkan]
    named += [name for name in config.devices.reserve if ":" in name]
    if unknown := [key for key in named if key not in keys]:
        detail = f"[devices] names {', '.join(unknown)}, which this machine does not have"
        yield Finding("devices", "warning", detail, "use the indexes that `meshd devices` shows")


def _check_health(device: Device) -> Finding:
    check = f"device {device.key}"
    if not device.problem:
        return Finding(check, "ok", device.name)
    fixes = (fix for cause, fix in _HEALTH_FIXES.items() if cause in device.problem)
    fix = next(fixes, "see `dmesg`" if device.healthy else "see `dmesg`; reset the device, or reboot")
    return Finding(check, "warning" if device.healthy else "failed", device.problem, fix)


def _check_access(backend: str, dev: Path, user: str | None) -> Iterator[Finding]:
    if backend == "cuda" and user and (dev / "nvidiactl").exists() and not (dev / "nvidia-uvm").exists():
        detail = "nvidia_uvm is not loaded, and items cannot load it"
        yield Finding(
            "cuda access", "warning", detail, "install nvidia-modprobe, and run `sudo meshd install` again"
        )
    paths = (path for pattern in _DEVICE_FILES.get(backend, ()) for path in sorted(dev.glob(pattern)))
    closed = (path for path in paths if (_cannot_write(user, path) if user else not os.access(path, os.W_OK)))
    if path := next((path for path in closed if path.exists()), None):
        who, file = user or pwd.getpwuid(os.geteuid()).pw_name, path.stat()
        fix = "add a udev rule that gives it to the group render, with mode 0660"
        if file.st_gid and file.st_mode & stat.S_IWGRP:
            group = next((each.gr_name for each in grp.getgrall() if each.gr_gid == file.st_gid), file.st_gid)
            fix = f"sudo usermod -aG {group} {who}; do the same for the daemon's account, and restart it"
        yield Finding(f"{backend} access", "failed", f"{who} cannot open {path}", fix)


def _cannot_write(user: str, path: Path) -> bool:
    """Whether `user` is denied writing to `path`. False if unknown: only root can try as another account."""
    try:
        account = pwd.getpwnam(user)
        groups = os.getgrouplist(user, account.pw_gid)
        tried = subprocess.run(
            ["test", "-w", path], user=account.pw_uid, group=account.pw_gid, extra_groups=groups
        )
    except (KeyError, OSError):
        return False
    return tried.returncode != 0
