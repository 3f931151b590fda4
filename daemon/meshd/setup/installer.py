"""`meshd install`: makes the accounts, writes a layout's files and starts the services."""

import os
import pwd
import shutil
import subprocess
import sys
from pathlib import Path

from meshd.base.paths import SUBMIT_GROUP
from meshd.base.system_files import private_opener
from meshd.setup.layout import BUS_FILE, ITEMS_HOME, SYSUSERS_FILE, File, Layout, state_dir
from meshd_protocol.errors import ErrorCode, MeshdError, invalid

# Succeeds for an account that can run this installation of meshd.
IMPORT_CHECK = (sys.executable, "-I", "-c", "import meshd.base.clock")


def has_systemd() -> bool:
    return Path("/run/systemd/system").is_dir()


def is_active(unit: str) -> bool:
    return subprocess.run(["systemctl", "is-active", "--quiet", unit]).returncode == 0


def require_systemd_and_root() -> None:
    if not has_systemd():
        raise invalid("this machine does not run systemd; start `meshd serve --config FILE` some other way")
    if os.geteuid() != 0:
        raise invalid("install needs root; run it with sudo")


def install(layout: Layout) -> None:
    """Apply a layout; safe to repeat. The bus restarts only if its files changed, as the fleet feels that."""
    if layout.bus and not is_active("meshd-bus") and not layout.bus.port_is_free():
        raise invalid(
            f"the bus needs port {layout.bus.port}, which is in use; if that is the nats-server "
            "package's own service, stop it with `sudo systemctl disable --now nats-server`"
        )
    _write(SYSUSERS_FILE, layout.files[SYSUSERS_FILE])
    _run("systemd-sysusers", str(SYSUSERS_FILE))
    run_user = layout.config.run.user or "meshd"
    for user in ("meshd", run_user, *(["meshd-bus"] if layout.bus else [])):
        _require_usable_python(user)
    _make_folder(state_dir(layout.config), "meshd", 0o700)
    _make_folder(ITEMS_HOME, run_user, 0o711)
    _make_folder(layout.config.run.homes, "meshd", 0o771)
    if (installer := os.environ.get("SUDO_USER", "root")) != "root":
        # Whoever installs can submit at once.
        _run("gpasswd", "--add", installer, SUBMIT_GROUP)
    changed = [path for path, file in layout.files.items() if _write(path, file)]
    _run("systemctl", "daemon-reload")
    if layout.bus:
        bus_changed = any(path.parent == BUS_FILE.parent or "meshd-bus" in str(path) for path in changed)
        _start("meshd-bus", "restart" if bus_changed else "start")
    _start("meshd", "restart")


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
        path.chmod(mode)
        shutil.chown(path, user, pwd.getpwnam(user).pw_gid)


def _write(path: Path, file: File) -> bool:
    """Write a file, and return whether its text changed. A secret is never readable by others meanwhile."""
    changed = not path.exists() or path.read_text(encoding="utf-8") != file.text
    if not path.parent.exists():
        path.parent.mkdir(parents=True)
        path.parent.chmod(0o755)
    if changed:
        temporary = path.with_name(f".{path.name}.new")
        with open(temporary, "w", encoding="utf-8", opener=private_opener) as out:
            out.write(file.text)
        temporary.replace(path)
    shutil.chown(path, "root", file.group)
    path.chmod(file.mode)
    return changed


def _start(unit: str, verb: str) -> None:
    _run("systemctl", "enable", "--quiet", unit)
    _run("systemctl", verb, unit, advice=f"; see `journalctl -u {unit}`")


def _run(*argv: str, advice: str = "") -> None:
    done = subprocess.run(argv, capture_output=True, text=True)
    if done.returncode:
        why = done.stderr.strip().partition("\n")[0].rstrip(".")
        raise MeshdError(ErrorCode.INTERNAL, f"`{' '.join(argv)}` failed: {why}{advice}")
