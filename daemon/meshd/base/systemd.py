"""systemd's protocols: journald's own, by which fields such as `MESHD_JOB` reach it, and sd_notify."""

import contextlib
import os
import re
import socket
import sys
from collections.abc import Mapping

_JOURNALD_SOCKET = "/run/systemd/journal/socket"
_PRIORITIES = {"critical": 2, "error": 3, "warning": 4, "info": 6, "debug": 7}
# With these, an entry always fits in one datagram.
_MAX_MESSAGE_BYTES, _MAX_VALUE_BYTES, _MAX_FIELDS = 32_768, 2048, 32
_BUFFER_BYTES = 8 << 20
_MAX_STATUS_LENGTH = 300


def stderr_is_journald() -> bool:
    """Whether stderr goes to journald. Terminals inherit `JOURNAL_STREAM`, so its value has to match."""
    try:
        stream = os.fstat(sys.stderr.fileno())
    except (OSError, ValueError):
        return False
    return os.environ.get("JOURNAL_STREAM") == f"{stream.st_dev}:{stream.st_ino}"


class JournaldWriter:
    """Sends log entries to journald without blocking. Those it cannot take are dropped, and counted later."""

    def __init__(self, path: str = _JOURNALD_SOCKET) -> None:
        self._path = path
        self._dropped = 0
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.setblocking(False)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)

    def write(self, level: str, message: str, fields: Mapping[str, str]) -> None:
        if self._dropped:
            notice = f"dropped {self._dropped} log entries that journald did not take"
            if self._send(_encode_entry("warning", notice, {"dropped": str(self._dropped)})):
                self._dropped = 0
        if not self._send(_encode_entry(level, message, fields)):
            self._dropped += 1

    def _send(self, entry: bytes) -> bool:
        try:
            self._socket.sendto(entry, self._path)
        except OSError:
            return False
        return True


def _encode_entry(level: str, message: str, fields: Mapping[str, str]) -> bytes:
    head = f"PRIORITY={_PRIORITIES[level]}\nSYSLOG_IDENTIFIER=meshd\n".encode()
    ours = (
        _encode_field(f"MESHD_{re.sub('[^A-Z0-9]', '_', name.upper())}"[:64], value, _MAX_VALUE_BYTES)
        for name, value in list(fields.items())[:_MAX_FIELDS]
    )
    return b"".join((head, _encode_field("MESSAGE", message, _MAX_MESSAGE_BYTES), *ours))


def _encode_field(name: str, value: str, max_bytes: int) -> bytes:
    """Encode a field in the length-prefixed form, in which no byte of a value can start another field."""
    data = value.encode(errors="backslashreplace")[:max_bytes].decode(errors="ignore").encode()
    return name.encode() + b"\n" + len(data).to_bytes(8, "little") + data + b"\n"


class Notifier:
    """Tells systemd how the daemon is doing (sd_notify). Without `NOTIFY_SOCKET` it does nothing.

    No method blocks or raises: a daemon must outlive a service manager that does not listen.
    """

    def __init__(self, environment: Mapping[str, str] = os.environ) -> None:
        name = environment.get("NOTIFY_SOCKET", "")
        self._address = "\0" + name[1:] if name.startswith("@") else name
        self._status: str | None = None

    def ready(self) -> None:
        self._send("READY=1")

    def status(self, text: str) -> None:
        """Set the line that `systemctl status` shows. Repeating it costs nothing."""
        # A newline would start another assignment, and names come from users.
        line = "".join(char if char.isprintable() else " " for char in text[:_MAX_STATUS_LENGTH])
        if line != self._status and self._send(f"STATUS={line}"):
            self._status = line

    def watchdog(self) -> None:
        """Reset systemd's watchdog. Call it from the event loop every second, even with no bus."""
        self._send("WATCHDOG=1")

    def stopping(self) -> None:
        self._send("STOPPING=1")

    def _send(self, assignment: str) -> bool:
        if self._address:
            with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
                channel.sendto(assignment.encode(), socket.MSG_DONTWAIT, self._address)
                return True
        return False
