"""Stands in for llama-server and its RPC server, which need devices. `stand_in.py ROLE GATES FLAG VALUE...`

Like the real ones, the server gives up on a subordinate that is not listening, and opens its port before
it can answer. Files in the GATES folder say how far each has come, and let it go on.
"""

import json
import os
import socket
import sys
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import pairwise
from pathlib import Path

role, gates = sys.argv[1], Path(sys.argv[2])
flags = {flag: value for flag, value in pairwise(sys.argv) if flag.startswith("--")}
address = flags["--host"], int(flags["--port"])
me = {"pid": os.getpid(), "flags": flags, "devices": os.environ["ROCR_VISIBLE_DEVICES"]}


def serve_rpc() -> None:
    (gates / "rpc started").touch()
    while not (gates / "let rpc listen").exists():
        time.sleep(0.02)
    with socket.create_server(address) as server:
        while True:
            with suppress(ConnectionError), server.accept()[0] as connection:
                connection.sendall(json.dumps(me).encode())


def ask(server: str) -> object:
    host, _, port = server.rpartition(":")
    with socket.create_connection((host, int(port))) as connection:
        return json.load(connection.makefile())


class Handler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        loaded = (gates / "let it load").exists()
        self.send_response(200 if loaded else 503)
        self.end_headers()
        self.wfile.write(json.dumps(me).encode())
        if not loaded:
            with (gates / "refusals").open("a") as file:
                file.write(".")


if role == "rpc":
    serve_rpc()
with (gates / "starts").open("a") as starts:
    starts.write(".")
me["subordinates"] = [ask(server) for server in flags.get("--rpc", "").split(",") if server]
HTTPServer(address, Handler).serve_forever()
