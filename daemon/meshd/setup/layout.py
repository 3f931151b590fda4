"""What `meshd install` will write on this machine, worked out in full before anything is written."""

import os
import re
import shutil
import sys
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path

from meshd.base.paths import MEMBER_FILE, UNITS
from meshd.base.system_files import read_limited
from meshd.bus.server import check_store, durability_gap, find_server, server_version
from meshd.config.bus import BusSettings
from meshd.config.daemon import PRIVATE_UIDS, Config, load_config, private_name
from meshd.setup import bus_config
from meshd.setup.hosts import BusHost
from meshd_protocol.errors import invalid

BUS_FILE = Path("/etc/meshd/bus/bus.conf")
BUS_STORE = Path("/var/lib/meshd-bus")
STATE_DIR = Path("/var/lib/meshd")
ITEMS_HOME = Path("/var/lib/meshd-job")
# Where each service notes what it started with.
RUN_FOLDERS = {"meshd": Path("/run/meshd"), "meshd-bus": Path("/run/meshd-bus")}

_HEAD = "# `meshd install` rewrites this file. Put your own changes in `systemctl edit`.\n[Service]\n"
_NAMED_ACCOUNTS = 64
SYSUSERS_FILE = Path("/etc/sysusers.d/meshd.conf")
POLKIT_FILE = Path("/etc/polkit-1/rules.d/50-meshd.rules")
_KEEP_AWAKE_RULE = """\
// For [owner] keep_awake.
polkit.addRule(function (action, subject) {
    if (action.id == "org.freedesktop.login1.inhibit-block-sleep" && subject.user == "meshd") {
        return polkit.Result.YES;
    }
});
"""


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
    for path in (
        state_dir(config),
        config.run.homes,
        *config.run.writable,
        *filter(None, [config.models.folder]),
    ):
        if not path.is_absolute() or ".." in path.parts:
            raise invalid(f"{path}: a service needs absolute paths in state_dir and [run]")
        # The service has its own /tmp, so a folder of the real one has to be brought in.
        private = path.is_relative_to("/tmp") or path.is_relative_to("/var/tmp")
        # With the dash, a share that is not mounted does not keep the member from starting.
        lines.append(f"{'BindPaths' if private else 'ReadWritePaths'}=-{_quoted(str(path))}")
    if config.run.as_submitter:
        # Unix permissions then decide in /home. Everything else stays read-only, and /root closed.
        lines += ["ProtectHome=no", "ReadWritePaths=-/home", "InaccessiblePaths=-/root -/run/user"]
    if modprobe := shutil.which("nvidia-modprobe"):
        # CUDA runs this setuid program to make its device files, which no item can do. The plus is for root.
        lines.append(
            f"ExecStartPre={_quoted(f'-+{python}')} -I -m meshd.setup.nvidia_files {_quoted(modprobe)}"
        )
    if config.owner.policy == "off":
        lines.append("Slice=system.slice")
    return _HEAD + "".join(f"{line}\n" for line in lines)


def bus_drop_in(binary: str, python: str) -> str:
    arguments = f"{_quoted(binary)} {BUS_FILE} {BUS_STORE} {RUN_FOLDERS['meshd-bus']}"
    return f"{_HEAD}ExecStart=\nExecStart={_quoted(python)} -I -m meshd.bus {arguments}\n"


def _quoted(text: str) -> str:
    if not text.isprintable() or re.search(r'["\\$]', text):
        raise invalid(f"{text!r} has a character that a systemd unit cannot hold")
    return f'"{text.replace("%", "%%")}"'


@dataclass(frozen=True)
class File:
    text: str
    mode: int = 0o644
    group: str = "root"


@dataclass
class Layout:
    """All that `meshd install` will write on this machine."""

    config: Config
    files: dict[Path, File] = field(default_factory=dict)
    # Where this machine is to run the bus, if at all.
    bus: BusHost | None = None
    # Why a power cut could lose acknowledged jobs there, and the fix.
    durability_gap: str | None = None


def lay_out(
    source: Path, bus_host: str | None = None, root: Path = Path("/"), *, rejoining: bool = False
) -> Layout:
    """Plan an installation. An earlier one under `root` keeps its settings, unless it is `rejoining`."""
    config = load_config(source)
    if not config.bus.servers:
        raise invalid(f"{source}: [bus] names no servers; `meshd init` writes a file that does")
    if config.bus != config.bus.model_copy(update=_paths_once_installed(source)):
        raise invalid(f"{source}: install copies this file alone, so [bus] ca and creds need absolute paths")
    layout = Layout(config)
    member = File(read_text(source), 0o640, "meshd")
    if not rejoining:
        _refuse_to_replace(_under(root, MEMBER_FILE), member.text)
    layout.files = {
        MEMBER_FILE: member,
        SYSUSERS_FILE: File(read_shipped("meshd.sysusers") + _private_accounts(config)),
        UNITS / "meshd.slice": File(read_shipped("meshd.slice")),
        UNITS / "meshd.service": File(read_shipped("meshd.service")),
        UNITS / "meshd.service.d/install.conf": File(member_drop_in(config, sys.executable)),
    }
    if config.owner.keep_awake:
        layout.files[POLKIT_FILE] = File(_KEEP_AWAKE_RULE)
    _add_bus(layout, source.parent, bus_host, root)
    return layout


def _private_accounts(config: Config) -> str:
    """Names for the first private accounts, since some programs look their own up."""
    uids = PRIVATE_UIDS[:_NAMED_ACCOUNTS] if config.run.user else ()
    homes = ((uid, _quoted(str(config.run.homes / str(uid)))) for uid in uids)
    return "".join(f'u {private_name(uid)} {uid} "meshd person" {home}\n' for uid, home in homes)


def _paths_once_installed(source: Path) -> dict[str, str | None]:
    written = tomllib.loads(read_text(source).removeprefix("\ufeff")).get("bus", {})
    bus = BusSettings(**written).located_in(MEMBER_FILE.parent)
    return {"ca": bus.ca, "creds": bus.creds}


def _add_bus(layout: Layout, folder: Path, named: str | None, root: Path) -> None:
    installed = _under(root, BUS_FILE)
    if not (source := _bus_source(layout.config, folder, named, installed)):
        return
    text, binary = read_text(source), os.path.realpath(find_server())
    check_store(text, _under(root, BUS_STORE))
    files = bus_files(text, {name: read_text(source.with_name(name)) for name in bus_config.tls_files(text)})
    if installed.exists() and bus_files(read_text(installed), {})[BUS_FILE] != files[BUS_FILE]:
        _refuse_to_replace(installed, files[BUS_FILE].text)
    for name in bus_config.tls_files(text):
        _refuse_to_replace(installed.with_name(name), files[BUS_FILE.with_name(name)].text)
    layout.durability_gap = durability_gap(server_version(binary), _under(root, BUS_STORE))
    layout.bus = bus_config.listens_on(text)
    layout.files |= files


def _bus_source(config: Config, folder: Path, named: str | None, installed: Path) -> Path | None:
    """The configuration of this machine's bus server. A host that the bus grew to is not in `servers`."""
    hosts = [BusHost.of(url) for url in config.bus.servers]
    here = [host for host in hosts if (host.name == named.lower() if named else host.is_this_machine())]
    if named and not here:
        raise invalid(f"--bus-host: choose from {', '.join(host.name for host in hosts)}")
    source = folder / bus_config.config_name(hosts.index(here[0]) + 1) if here else None
    if source and source.exists():
        if len(here) > 1:
            raise invalid("several of the bus hosts are this machine; choose one with --bus-host")
        return source
    if installed.exists():
        return installed
    # A bus that answers there already is somebody's own.
    if here and (named or here[0].port_is_free()):
        raise invalid(
            f"this machine is the bus host {here[0].name}, and {source} is missing; "
            "bring the whole folder that `meshd init` wrote"
        )
    return None


def bus_files(text: str, tls: Mapping[str, str]) -> dict[Path, File]:
    """A bus host's files, from a configuration and those beside it. The configuration comes last."""
    binary = os.path.realpath(find_server())
    text = bus_config.localize(text, BUS_FILE.parent, BUS_STORE, server_version(binary))
    return {
        **{BUS_FILE.with_name(name): File(each, 0o640, "meshd-bus") for name, each in tls.items()},
        UNITS / "meshd-bus.service": File(read_shipped("meshd-bus.service")),
        UNITS / "meshd-bus.service.d/install.conf": File(bus_drop_in(binary, sys.executable)),
        BUS_FILE: File(text, 0o640, "meshd-bus"),
    }


def _refuse_to_replace(path: Path, text: str) -> None:
    if path.exists() and read_text(path) != text:
        raise invalid(
            f"{path} exists and differs, and install never overwrites settings; "
            f"remove it, or keep it with `meshd install {MEMBER_FILE}`"
        )


def _under(root: Path, path: Path) -> Path:
    return root / path.relative_to("/")


def read_text(path: Path) -> str:
    try:
        with path.open(encoding="utf-8") as file:
            return read_limited(file, path)
    except OSError as error:
        raise invalid(f"{path}: {error.strerror}") from None
    except ValueError:
        raise invalid(f"{path} is not UTF-8 text") from None
