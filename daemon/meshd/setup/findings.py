"""What the doctor's checks have in common."""

import os
import pwd
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Literal


@dataclass(frozen=True)
class Finding:
    check: str
    state: Literal["ok", "warning", "failed"]
    detail: str
    fix: str | None = None


def cannot_write(user: str, path: Path) -> bool:
    """False when there is no telling: only root can try as another account."""
    try:
        account = pwd.getpwnam(user)
        groups = os.getgrouplist(user, account.pw_gid)
        tried = subprocess.run(
            ["test", "-w", path], user=account.pw_uid, group=account.pw_gid, extra_groups=groups
        )
    except (KeyError, OSError):
        return False
    return tried.returncode != 0
