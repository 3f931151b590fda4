"""`after_peers.py HOST:PORT,... COMMAND...` becomes the command once every address accepts a connection."""

import os
import socket
import sys
import time

_TIMEOUT_SECONDS = 120


def main(servers: str, argv: list[str]) -> None:
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    for server in servers.split(","):
        host, _, port = server.rpartition(":")
        while error := _try_connect(host, int(port)):
            if time.monotonic() > deadline:
                sys.exit(f"the subordinate at {server} did not answer in {_TIMEOUT_SECONDS} s: {error}")
            time.sleep(0.1)
    try:
        os.execvp(argv[0], argv)
    except OSError as error:
        sys.exit(f"cannot start {argv[0]}: {error.strerror}")


def _try_connect(host: str, port: int) -> OSError | None:
    try:
        socket.create_connection((host, port), timeout=2).close()
    except OSError as error:
        return error
    return None


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
