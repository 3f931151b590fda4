"""A gang's part. It adds up the ranks through rank 0, says in FOLDER that it has, and waits for FOLDER/open.

Like a collective library, it fails as soon as a peer's connection closes.
"""

import json
import os
import select
import socket
import sys
import time
from pathlib import Path

folder = Path(sys.argv[1])
rank, size = int(os.environ["MESHD_RANK"]), int(os.environ["MESHD_GANG_SIZE"])
master = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])

if rank == 0:
    with socket.create_server(master) as server:
        peers = [server.accept()[0] for _ in range(size - 1)]
    total = sum(peer.recv(1)[0] for peer in peers)
    for peer in peers:
        peer.sendall(bytes([total]))
else:
    while (peer := socket.socket()).connect_ex(master):
        peer.close()
        time.sleep(0.05)
    peer.sendall(bytes([rank]))
    peers, total = [peer], peer.recv(1)[0]

note = {name.removeprefix("MESHD_").lower(): value for name, value in os.environ.items() if "MESHD_" in name}
draft = folder / f"{os.getpid()}.new"
draft.write_text(json.dumps(note | {"pid": os.getpid(), "total": total}))
draft.rename(draft.with_suffix(".json"))

while not (folder / "open").exists():
    if select.select(peers, [], [], 0.05)[0] and not (folder / "open").exists():
        sys.exit("a peer has gone")
print(total)
