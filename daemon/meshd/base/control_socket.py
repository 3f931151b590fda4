"""The way to a daemon's local socket: a line of JSON each way."""

import contextlib
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path

# `sun_path` holds 104 bytes on macOS and 108 on Linux.
_MAX_ADDRESS_BYTES = 100
_MAX_ANSWER_BYTES = 1 << 20
_ANSWER_SECONDS = 15


def exchange(path: Path, request: str) -> bytes:
    """Send a request to the daemon and return its answer. Raises OSError when no daemon answers there."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(_ANSWER_SECONDS)
        with short_address(path) as address:
            connection.connect(address)
        connection.sendall(request.encode() + b"\n")
        with connection.makefile("rb") as lines:
            line = lines.readline(_MAX_ANSWER_BYTES)
    if not line:
        raise ConnectionResetError("the daemon hung up")
    return line


@contextlib.contextmanager
def short_address(path: Path) -> Iterator[str]:
    """A name for `path` that fits a socket address: itself, or a way there through a short-lived link."""
    if len(bytes(path)) <= _MAX_ADDRESS_BYTES:
        yield str(path)
        return
    # Not TMPDIR, which may be as long.
    with tempfile.TemporaryDirectory(prefix="meshd-", dir="/tmp") as folder:
        link = Path(folder, "to")
        link.symlink_to(path.absolute().parent)
        yield str(link / path.name)
