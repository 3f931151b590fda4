"""Where a client looks for its fleet. It loads quickly, so `meshd run` can start a private one early."""

import os
from pathlib import Path

import platformdirs

MEMBER_FILE = Path("/etc/meshd/member.toml")
UNITS = Path("/etc/systemd/system")
# On a member, whoever is in it is themselves on the fleet.
SUBMIT_GROUP = "meshd-submit"


def service_socket() -> Path:
    """The installed daemon's control socket, which every local user may use."""
    return Path(os.environ.get("MESHD_CONTROL_SOCKET", "/run/meshd/control.sock"))


def on_a_member() -> bool:
    if "MESHD_CONTROL_SOCKET" in os.environ:
        return not _absent(service_socket())
    # `uninstall` keeps the settings.
    return not _absent(service_socket()) or not (_absent(MEMBER_FILE) or _absent(UNITS / "meshd.service"))


def client_files() -> list[Path]:
    return [platformdirs.user_config_path("meshd") / "client.toml", Path("/etc/meshd/client.toml")]


def user_state() -> Path:
    return platformdirs.user_state_path("meshd")


def served_bus_file() -> Path:
    """The file that holds the login to the bus of this user's `meshd serve`. It outlasts that daemon."""
    return user_state() / "served-bus.json"


def may_name_a_fleet() -> bool:
    files = *client_files(), served_bus_file()
    return bool(os.environ.get("NATS_URL")) or not all(map(_absent, files)) or on_a_member()


def _absent(path: Path) -> bool:
    """Whether the path surely does not exist. A folder that cannot be read may hold it."""
    try:
        path.lstat()
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False
