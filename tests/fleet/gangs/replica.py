"""A replica. Once FOLDER/open exists, it tells each caller its member and its process id."""

import os
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path

while not Path(sys.argv[1], "open").exists():
    time.sleep(0.05)
with socket.create_server(("127.0.0.1", int(os.environ["MESHD_PORT"]))) as server:
    while True:
        with suppress(OSError), server.accept()[0] as caller:
            caller.sendall(f"{os.environ['MESHD_MEMBER']} {os.getpid()}".encode())
