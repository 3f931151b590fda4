"""The systemd units that meshd ships, and the drop-ins that fit them to one machine."""

import re
import shutil
from importlib import metadata
from pathlib import Path

from meshd.config.daemon import Config
from meshd_protocol.errors import invalid

MEMBER_FILE = Path("/etc/meshd/member.toml")
CLIENT_FILE = Path("/etc/meshd/client.toml")
BUS_FILE = Path("/etc/meshd/bus/bus.conf")
BUS_STORE = Path("/var/lib/meshd-bus")
STATE_DIR = Path("/var/lib/meshd")
ITEMS_HOME = Path("/var/lib/meshd-job")

_HEAD = "# `meshd install` rewrites this file. Put your own changes in `systemctl edit`.\n[Service]\n"


def read_shipped(name: str) -> str:
    checkout = Path(__file__).parents[3]
    if (checkout / "systemd" / name).is_file():
        return (checkout / "systemd" / name).read_text()
    for file in metadata.files("meshd") or ():
        if file.parts[-2:] == ("systemd", name):
            return file.read_text()
    raise invalid(f"this installation of meshd lacks {name}; install meshd again")


def state_dir(config: Config) -> Path:
    """Return the service's state directory. The usual default is in the caller's home, not the service's."""
    return config.state_dir if "state_dir" in config.model_fields_set else STATE_DIR


def member_drop_in(config: Config, python: str) -> str:
    lines = [
        "ExecStart=",
        f"ExecStart={_quoted(python)} -I -m meshd serve --config {MEMBER_FILE}",
        f"Environment={_quoted(f'MESHD_CONFIG_STATE_DIR={state_dir(config)}')}",
    ]
    for path in (state_dir(config), *config.run.writable):
        if not path.is_absolute() or ".." in path.parts:
            raise invalid(f"{path}: a service needs absolute paths in state_dir and [run] writable")
        # The service has its own /tmp, so a folder of the real one has to be brought in.
        private = path.is_relative_to("/tmp") or path.is_relative_to("/var/tmp")
        # With the dash, a share that is not mounted does not keep the member from starting.
        lines.append(f"{'BindPaths' if private else 'ReadWritePaths'}=-{_quoted(str(path))}")
    if modprobe := shutil.which("nvidia-modprobe"):
        # CUDA runs this setuid program to load its module, which no item can do. The plus runs it as root.
        lines.append(f"ExecStartPre={_quoted(f'-+{modprobe}')} -u -c 0")
    if config.owner.policy == "off":
        lines.append("Slice=system.slice")
    return _HEAD + "".join(f"{line}\n" for line in lines)


def bus_drop_in(binary: str, python: str) -> str:
    arguments = f"{_quoted(binary)} {BUS_FILE} {BUS_STORE} /run/meshd-bus"
    return f"{_HEAD}ExecStart=\nExecStart={_quoted(python)} -I -m meshd.bus.server {arguments}\n"


def _quoted(text: str) -> str:
    if not text.isprintable() or re.search(r'["\\$]', text):
        raise invalid(f"{text!r} has a character that a systemd unit cannot hold")
    return f'"{text.replace("%", "%%")}"'
