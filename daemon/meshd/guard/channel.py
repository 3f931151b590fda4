"""The socket between a daemon and its guard: JSON lines, some with file descriptors.

Neither end ever waits for the other. Both write in bursts, and two full buffers would be a deadlock.
"""

import contextlib
import json
import os
import socket
from collections import deque
from collections.abc import Sequence
from typing import Any

_READ_BYTES = 1 << 16
# A read stops after the first write that carried any.
_MAX_DESCRIPTORS = 16


class GuardChannel:
    def __init__(self, end: socket.socket) -> None:
        end.setblocking(False)
        self._socket = end
        self._unsent: deque[tuple[bytes, list[int]]] = deque()
        self._unread = b""
        self._descriptors: deque[int] = deque()

    def fileno(self) -> int:
        return self._socket.fileno()

    @property
    def backlogged(self) -> bool:
        """Whether `flush` has to be called once the socket is writable."""
        return bool(self._unsent)

    def send(self, message: dict[str, Any], descriptors: Sequence[int] = ()) -> None:
        """Queues the message. Its descriptors are closed once they have been sent."""
        line = json.dumps(message | {"descriptors": len(descriptors)} if descriptors else message)
        self._unsent.append((line.encode() + b"\n", list(descriptors)))
        self.flush()

    def flush(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while self._unsent:
                data, descriptors = self._unsent[0]
                try:
                    sent = socket.send_fds(self._socket, [data], descriptors)
                except ConnectionError:
                    # `receive` is what reports that the other end has gone.
                    sent = len(data)
                while descriptors:
                    os.close(descriptors.pop())
                self._unsent.popleft()
                if sent < len(data):
                    self._unsent.appendleft((data[sent:], []))

    def receive(self) -> list[dict[str, Any]]:
        """The messages that have arrived whole. Raises `EOFError` once the other end has gone."""
        try:
            data, descriptors, _, _ = socket.recv_fds(self._socket, _READ_BYTES, _MAX_DESCRIPTORS)
        except BlockingIOError:
            return []
        except ConnectionError:
            raise EOFError from None
        if not data:
            raise EOFError
        self._descriptors += descriptors
        *lines, self._unread = (self._unread + data).split(b"\n")
        messages = list(map(json.loads, lines))
        for message in messages:
            if "descriptors" in message:
                message["descriptors"] = [self._descriptors.popleft() for _ in range(message["descriptors"])]
        return messages

    def close(self) -> None:
        self._socket.close()
        while self._unsent:
            for descriptor in self._unsent.pop()[1]:
                os.close(descriptor)
