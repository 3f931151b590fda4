"""Where a client looks for its fleet. It loads quickly, so `meshd run` can start a private one early."""

import os
from pathlib import Path

import platformdirs


def client_files() -> list[Path]:
    return [platformdirs.user_config_path("meshd") / "client.toml", Path("/etc/meshd/client.toml")]


def served_bus_file() -> Path:
    """The file that holds the login to the bus of this user's `meshd serve`. It outlasts that daemon."""
    return platformdirs.user_state_path("meshd") / "served-bus.json"


def may_name_a_fleet() -> bool:
    files = *client_files(), served_bus_file()
    return bool(os.environ.get("NATS_URL")) or not all(map(_absent, files))


def _absent(path: Path) -> bool:
    """Whether the path surely does not exist. A folder that cannot be read may hold it."""
    try:
        path.lstat()
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False
