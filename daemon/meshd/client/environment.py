"""The caller's environment, as a job takes it along."""

import os
from collections.abc import Mapping
from typing import Any

# The bus's credentials, a daemon's settings, and what an item is told of its own job.
_WITHHELD = ("NATS_", "MESHD_")


def with_environment(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Replaces `export_env` by the variables that it stands for. Those of `env` win."""
    fields = dict(fields)
    given = fields.get("env") or {}
    if fields.pop("export_env", False) and isinstance(given, Mapping):
        own = {name: value for name, value in os.environ.items() if name and not name.startswith(_WITHHELD)}
        if "cwd" in fields or not _is_here(own.get("PWD", "")):
            own.pop("PWD", None)
        fields["env"] = own | dict(given)
    return fields


def _is_here(path: str) -> bool:
    try:
        return os.path.samefile(path, ".")
    except OSError:
        return False
