"""How long the people logged in have been idle. It may start a process, so ask off the event loop."""

import contextlib
import math
import os
import re
import subprocess
import time
from pathlib import Path

# Pseudo-terminals and consoles on Linux, then pseudo-terminals on macOS.
_TERMINALS = {"dev/pts": re.compile(r"[0-9]+"), "dev": re.compile(r"tty[1-9][0-9]*|ttys[0-9]{3}")}
_LOGINCTL_SECONDS = 3


def terminal_idle(host_root: Path, items_uid: int | None) -> float | None:
    """As `w` reckons it: input sets a terminal's access time, and output does not."""
    inputs: list[float] = []
    seen = False
    for folder, names in _TERMINALS.items():
        with contextlib.suppress(OSError):
            path = os.path.join(host_root, folder)
            inputs += [
                _last_input(path, name, items_uid) for name in filter(names.fullmatch, os.listdir(path))
            ]
            seen = True
    # A time far in the future is from before the clock was set back, and is no sign of input.
    return min((abs(time.time() - each) for each in inputs), default=math.inf) if seen else None


def _last_input(folder: str, name: str, items_uid: int | None) -> float:
    with contextlib.suppress(OSError):
        status = os.stat(f"{folder}/{name}")
        # A console that nobody has logged in at is root's, and was touched at boot.
        unused = name.startswith("tty") and status.st_uid == 0
        if status.st_uid != items_uid and not unused:
            return status.st_atime
    return -math.inf


def desktop_idle(host_root: Path) -> float | None:
    """By logind's idle hint, which a desktop raises after its own delay: so 0 or infinite."""
    try:
        folder = host_root / "run/systemd/sessions"
        # Beside each session's file is a FIFO, which would block a reader.
        desktops = [path.name for path in folder.iterdir() if path.name.isalnum() and _is_desktop(path)]
        if not desktops:
            return math.inf
        hints = subprocess.run(
            ["loginctl", "show-session", "--property=IdleHint", "--value", *desktops],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_LOGINCTL_SECONDS,
            check=True,
        ).stdout.split()
    except (OSError, subprocess.SubprocessError):
        return None
    return 0 if b"no" in hints else math.inf


def _is_desktop(session: Path) -> bool:
    lines = set(session.read_bytes().splitlines())
    return {b"ACTIVE=1", b"CLASS=user"} <= lines and bool({b"TYPE=x11", b"TYPE=wayland", b"TYPE=mir"} & lines)
