"""journald's native protocol, the only route by which fields such as `MESHD_JOB` reach the journal."""

import os
import re
import socket
import sys
from collections.abc import Mapping

SOCKET = "/run/systemd/journal/socket"
_PRIORITIES = {"critical": 2, "error": 3, "warning": 4, "info": 6, "debug": 7}
# With these, an entry always fits in one datagram.
_MESSAGE_BYTES, _VALUE_BYTES, _MOST_FIELDS = 32_768, 2048, 32
_BUFFER_BYTES = 8 << 20


def captures_stderr() -> bool:
    """`JOURNAL_STREAM` alone proves nothing: a desktop's terminals inherit it from their own service."""
    try:
        stream = os.fstat(sys.stderr.fileno())
    except (OSError, ValueError):
        return False
    return os.environ.get("JOURNAL_STREAM") == f"{stream.st_dev}:{stream.st_ino}"


class Journal:
    """Never blocks. What a stalled journald cannot take is dropped, and counted in a later entry."""

    def __init__(self, path: str = SOCKET) -> None:
        self._path = path
        self._dropped = 0
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.setblocking(False)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)

    def write(self, level: str, message: str, fields: Mapping[str, str]) -> None:
        if self._dropped:
            notice = f"dropped {self._dropped} log entries that journald did not take"
            if self._send(_entry("warning", notice, {"dropped": str(self._dropped)})):
                self._dropped = 0
        if not self._send(_entry(level, message, fields)):
            self._dropped += 1

    def _send(self, entry: bytes) -> bool:
        try:
            self._socket.sendto(entry, self._path)
        except OSError:
            return False
        return True


def _entry(level: str, message: str, fields: Mapping[str, str]) -> bytes:
    head = f"PRIORITY={_PRIORITIES[level]}\nSYSLOG_IDENTIFIER=meshd\n".encode()
    ours = (
        _field(f"MESHD_{re.sub('[^A-Z0-9]', '_', name.upper())}"[:64], value, _VALUE_BYTES)
        for name, value in list(fields.items())[:_MOST_FIELDS]
    )
    return b"".join((head, _field("MESSAGE", message, _MESSAGE_BYTES), *ours))


def _field(name: str, value: str, most: int) -> bytes:
    """Always the form with a length, in which no byte of a value can start another field."""
    data = value.encode(errors="backslashreplace")[:most].decode(errors="ignore").encode()
    return name.encode() + b"\n" + len(data).to_bytes(8, "little") + data + b"\n"
