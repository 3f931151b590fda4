"""Decides what becomes of standard input. Items do not share it, so it is never dropped unasked."""

import array
import contextlib
import fcntl
import os
import stat
import tempfile
import termios
from pathlib import Path
from typing import Any

import click

from meshd_protocol import limits
from meshd_protocol.errors import invalid, over_limit

UNREAD = (
    "standard input has data that no item would get; give --stdin to send it to every item, "
    "--each-line - for an item a line, or --no-stdin to leave it alone"
)
_FILE_OPTIONS = ("file", "each_line", "from_json", "from_csv")


def resolve_option(options: dict[str, Any]) -> bool:
    """Turns `--stdin` into the job's field. Returns whether input that comes later would be dropped."""
    wanted = options.pop("stdin")
    reader = next((name for name in _FILE_OPTIONS if _is_stdin(options.get(name))), None)
    if wanted and reader:
        raise invalid(f"--stdin and --{reader.replace('_', '-')} cannot both read stdin")
    if wanted:
        options["stdin"] = _spooled()
    unclaimed = wanted is None and reader is None
    if unclaimed and has_data():
        raise invalid(UNREAD)
    return unclaimed


def has_data() -> bool:
    """Whether a file or pipe on stdin has unread data. What is typed at a terminal is for the shell."""
    with contextlib.suppress(OSError):
        status = os.fstat(0)
        if stat.S_ISREG(status.st_mode):
            return status.st_size > os.lseek(0, 0, os.SEEK_CUR)
        if stat.S_ISFIFO(status.st_mode) or stat.S_ISSOCK(status.st_mode):
            waiting = array.array("i", [0])
            fcntl.ioctl(0, termios.FIONREAD, waiting)
            return waiting[0] > 0
    return False


def _is_stdin(path: str | None) -> bool:
    with contextlib.suppress(OSError, ValueError):
        return path is not None and (path == "-" or os.path.samestat(os.stat(path), os.fstat(0)))
    return False


def _spooled() -> Path:
    """Copies stdin to a file that lasts as long as the command: it is read to hash it and to send it."""
    file = click.get_current_context().with_resource(tempfile.NamedTemporaryFile(prefix="meshd-stdin-"))  # noqa: SIM115
    while data := os.read(0, limits.MIB):
        file.write(data)
        if file.tell() > limits.STDIN_BYTES:
            limit = f"{limits.STDIN_BYTES // limits.GIB} GiB"
            raise over_limit(f"--stdin: it is over the limit of {limit}; save it to a file, and --send that")
    file.flush()
    return Path(file.name)
