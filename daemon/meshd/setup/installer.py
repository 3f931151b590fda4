"""`meshd install` and `uninstall`: makes the accounts, writes a layout's files and starts the services."""

import contextlib
import grp
import os
import pwd
import shutil
import stat
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from meshd.base.paths import MEMBER_FILE, SUBMIT_GROUP, UNITS
from meshd.base.started import CODE, changed_since_start
from meshd.base.system_files import private_opener
from meshd.bus.server import LOGINS_FILE
from meshd.config.daemon import Config, RunSettings
from meshd.setup import bus_config, services
from meshd.setup import layout as paths
from meshd.setup.hosts import BusHost
from meshd.setup.layout import ITEMS_HOME, RUN_FOLDERS, SYSUSERS_FILE, File, Layout, state_dir
from meshd.setup.restarts import Say, items_finished
from meshd_protocol.errors import invalid

# Succeeds for an account that can run this installation of meshd.
IMPORT_CHECK = (sys.executable, "-I", "-c", "import meshd.base.clock")


def prepare(layout: Layout) -> None:
    """Make the accounts, and raise if this machine cannot run the layout. Nothing is started."""
    if layout.bus:
        services.check_port(layout.bus)
    _write(SYSUSERS_FILE, layout.files[SYSUSERS_FILE])
    services.run("systemd-sysusers", str(SYSUSERS_FILE))
    for user in ("meshd", layout.config.run.user or "meshd", *(["meshd-bus"] if layout.bus else [])):
        _require_usable_python(user)


def install(layout: Layout, say: Say, *, now: bool) -> list[str]:
    """Apply a layout, and return the units that it started. One that is up to date is left alone."""
    prepare(layout)
    write_files(layout.files)
    _make_folder(state_dir(layout.config), "meshd", 0o700)
    _make_folder(ITEMS_HOME, layout.config.run.user or "meshd", 0o711)
    _make_folder(layout.config.run.homes, "meshd", 0o771)
    installer = os.environ.get("SUDO_USER", "root")
    if installer not in ("root", *grp.getgrnam(SUBMIT_GROUP).gr_mem):
        # Whoever installs can submit at once.
        services.run("gpasswd", "--add", installer, SUBMIT_GROUP)
    if layout.bus and services.claim_port(layout.bus):
        say("turned off nats-server.service, which its package had started on the bus's port")
    units = [
        unit for unit in ("meshd-bus", "meshd") if (layout.bus or unit == "meshd") and _is_due(unit, say)
    ]
    waits = "meshd" in units and not now
    with items_finished(layout.config, say) if waits else contextlib.nullcontext():
        for unit in units:
            services.start(unit)
    return units


def _is_due(unit: str, say: Say) -> bool:
    if not services.is_active(unit):
        return True
    if not services.is_enabled(unit):
        services.run("systemctl", "enable", "--quiet", unit)
    if changed := changed_since_start(RUN_FOLDERS[unit]):
        what = ", ".join("the meshd package" if each == CODE else each for each in changed)
        say(f"{unit}.service needs a restart, for a change of {what}")
    return bool(changed)


def write_files(files: Mapping[Path, File]) -> None:
    changed = [path for path, file in files.items() if _write(path, file)]
    pending = services.run("systemctl", "show", "--value", "-p", "NeedDaemonReload", "meshd", "meshd-bus")
    if "yes" in pending or any(path.is_relative_to(UNITS) for path in changed):
        services.run("systemctl", "daemon-reload")


def uninstall(config: Config, say: Say, *, now: bool, purge: bool) -> list[Path]:
    """Stop and remove the services. Return the folders of settings and data that are left."""
    units = [unit for unit in RUN_FOLDERS if (UNITS / f"{unit}.service").exists()]
    with contextlib.nullcontext() if now else items_finished(config, say):
        # The member first, so that it can hand its leases back.
        for unit in units:
            services.run("systemctl", "disable", "--quiet", "--now", unit)
    for unit in RUN_FOLDERS:
        (UNITS / f"{unit}.service").unlink(missing_ok=True)
        (drop_in := UNITS / f"{unit}.service.d/install.conf").unlink(missing_ok=True)
        # What `systemctl edit` wrote is the administrator's.
        with contextlib.suppress(OSError):
            drop_in.parent.rmdir()
    for path in (UNITS / "meshd.slice", SYSUSERS_FILE, paths.POLKIT_FILE):
        path.unlink(missing_ok=True)
    services.run("systemctl", "daemon-reload")
    own = paths.BUS_STORE, paths.STATE_DIR, ITEMS_HOME, RunSettings().homes, MEMBER_FILE.parent
    # A folder that the settings name may hold more than meshd's, and so may a mount.
    for folder in own if purge else ():
        if not (folder.is_mount() or folder.is_symlink()):
            services.run("rm", "-rf", "--one-file-system", str(folder))
    named = state_dir(config), config.run.homes, *filter(None, [config.models.folder])
    return [folder for folder in dict.fromkeys((*own, *named)) if folder.exists()]


def _require_usable_python(user: str) -> None:
    try:
        account = pwd.getpwnam(user)
    except KeyError:
        raise invalid(f"[run] user: this machine has no account {user!r}; make it with useradd") from None
    try:
        subprocess.run(
            IMPORT_CHECK,
            user=account.pw_uid,
            group=account.pw_gid,
            extra_groups=[],
            cwd="/",
            capture_output=True,
            check=True,
        )
        # The service has a /tmp of its own.
        usable = not sys.executable.startswith(("/tmp/", "/var/tmp/"))
    except (OSError, subprocess.CalledProcessError):
        usable = False
    if not usable:
        raise invalid(
            f"the account {user} cannot run meshd from {sys.prefix}; "
            "install meshd where every account can read it, such as a virtual environment in /opt/meshd"
        )


def _make_folder(path: Path, user: str, mode: int) -> None:
    # A folder that somebody else made is never given away.
    if path == ITEMS_HOME or not path.exists():
        path.mkdir(parents=True, exist_ok=True)
        _set_access(path, user, grp.getgrgid(pwd.getpwnam(user).pw_gid).gr_name, mode)


def _write(path: Path, file: File) -> bool:
    """Write a file, and return whether its text changed. A secret is never readable by others meanwhile."""
    changed = not path.exists() or path.read_text(encoding="utf-8") != file.text
    for folder in reversed(path.parents):
        if not folder.exists():
            folder.mkdir()
            folder.chmod(0o755)
    if changed:
        temporary = path.with_name(f".{path.name}.new")
        with open(temporary, "w", encoding="utf-8", opener=private_opener) as out:
            out.write(file.text)
            out.flush()
            os.fsync(out.fileno())
        _set_access(temporary, "root", file.group, file.mode)
        temporary.replace(path)
    _set_access(path, "root", file.group, file.mode)
    return changed


def _set_access(path: Path, user: str, group: str, mode: int) -> None:
    found = path.stat()
    if (found.st_uid, found.st_gid) != (pwd.getpwnam(user).pw_uid, grp.getgrnam(group).gr_gid):
        shutil.chown(path, user, group)
    if stat.S_IMODE(found.st_mode) != mode:
        path.chmod(mode)


class InstalledBus:
    """The `BusService` of systemd."""

    file, store = paths.BUS_FILE, paths.BUS_STORE

    def check_port(self, host: BusHost) -> None:
        services.check_port(host)
        _require_usable_python("meshd-bus")

    def configure(self, text: str, tls: Mapping[str, str]) -> None:
        for path in (self.store, *self.store.glob(LOGINS_FILE)):
            shutil.chown(path, "meshd-bus", "meshd-bus")
        write_files(paths.bus_files(text, tls))

    def start(self) -> None:
        if not services.is_active("meshd-bus"):
            services.claim_port(bus_config.listens_on(paths.read_text(self.file)))
            services.start("meshd-bus")

    def stop(self) -> None:
        if (UNITS / "meshd-bus.service").exists():
            services.run("systemctl", "stop", "meshd-bus")
