"""Writes a `member.toml`: a new fleet's, and that of a machine which joins one."""

import json
import tomllib
from collections.abc import Mapping
from typing import Any

import tomlkit

from meshd_protocol.errors import invalid

# What describes one machine, and so is not handed on to another.
_OWN_SETTINGS = ("name", "address", "state_dir", "host_root", "cpus", "memory", "labels")
_OWN_TABLES = ("owner", "devices", "election", "metrics")
_LOGIN = ("servers", "user", "password", "ca", "creds", "replicas")


def new(*, allow_adhoc: bool = False, as_submitter: bool = False) -> str:
    """A file that lacks only its login."""
    return f"""\
# After an edit, run `sudo meshd install /etc/meshd/member.toml`.
# Whoever reads this file can act as a member, so keep it private.
state_dir = "/var/lib/meshd"
# true: run any command or function that a submitter names. false: only the programs below.
allow_adhoc = {json.dumps(allow_adhoc)}

[bus]

[run]
user = "meshd-job"
# true: people's items run under their own Unix accounts. false: each person gets a private one.
as_submitter = {json.dumps(as_submitter)}
# Folders that items may write to, besides /tmp and their home.
writable = []

[owner]
# "server" on a machine that nobody sits at.
policy = "workstation"

# [programs.render]
# command = ["blender", "-b", "/data/scene.blend", "-f", "{{}}"]
"""


def with_login(text: str, login: Mapping[str, Any], **identity: str) -> str:
    """Gives the file a `[bus]` login, and the `identity` that goes with it. All else stays."""
    document = tomlkit.parse(text.removeprefix("\ufeff"))
    document.update(identity)
    bus = document.setdefault("bus", tomlkit.table())
    bus.pop("creds", None)
    for key, value in login.items():
        bus[key] = tomlkit.string(value, multiline=True) if key == "ca" else value
    return tomlkit.dumps(document)


def shared_settings(text: str) -> str:
    """The settings of a member that suit the fleet's other members too."""
    settings = tomllib.loads(text.removeprefix("\ufeff"))
    settings["bus"] = {key: value for key, value in settings.get("bus", {}).items() if key not in _LOGIN}
    return tomlkit.dumps(
        {key: each for key, each in settings.items() if key not in _OWN_SETTINGS + _OWN_TABLES}
    )


def from_settings(settings: str) -> str:
    """A new file with the settings that came with an invitation."""
    document = tomlkit.parse(new())
    try:
        given = tomllib.loads(settings)
    except ValueError as error:
        raise invalid(
            f"the token's settings are not TOML: {error}; get another with `meshd invite`"
        ) from None
    for key, value in given.items():
        if isinstance(value, dict) and key in document:
            document.setdefault(key).update(value)
        else:
            document[key] = value
    return tomlkit.dumps(document)
