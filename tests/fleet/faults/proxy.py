"""A loopback TCP proxy that can go silent, as a failed switch or a NAT that forgot its table does."""

import socket
import threading
from contextlib import suppress
from typing import Self


class BlackHoleProxy:
    """A connection that was open at any time during an outage stays open, and silent, for good."""

    def __init__(self, target_port: int) -> None:
        self._target = ("127.0.0.1", target_port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets = [self._listener]
        self._silenced = threading.Event()
        # The size of each piece that the server has sent to a client.
        self.downstream: list[int] = []
        self.url = f"nats://127.0.0.1:{self._listener.getsockname()[1]}"

    def __enter__(self) -> Self:
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        for each in self._sockets:
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()

    def go_silent(self) -> None:
        self._silenced.set()

    def recover(self) -> None:
        self._silenced = threading.Event()

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                self._sockets.append(client := self._listener.accept()[0])
                if (silenced := self._silenced).is_set():
                    continue
                self._sockets.append(server := socket.create_connection(self._target))
                for ends in ((client, server, []), (server, client, self.downstream)):
                    threading.Thread(target=_forward, args=(*ends, silenced), daemon=True).start()


def _forward(source: socket.socket, sink: socket.socket, sizes: list[int], silenced: threading.Event) -> None:
    with suppress(OSError):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while (data := source.recv(1 << 16)) and not silenced.is_set():
            sizes.append(len(data))
            sink.sendall(data)
        if not silenced.is_set():
            sink.shutdown(socket.SHUT_WR)
