"""systemd's readiness, status and watchdog notifications."""

import contextlib
import os
import socket
from collections.abc import Mapping

_MAX_STATUS_LENGTH = 300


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
