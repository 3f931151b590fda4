"""A model hub on loopback, with the three requests that sizing and fetching make."""

import hashlib
import json
import re
import threading
from collections import Counter
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "c0ffee" + "0" * 34


class Hub(ThreadingHTTPServer):
    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories: dict[str, dict[str, bytes]] = {}
        # By repository: the token that its files need, the bytes sent, and the tokens seen.
        self.gates: dict[str, str] = {}
        self.sent: Counter[str] = Counter()
        self.tokens: dict[str, set[str | None]] = {}
        # A download stops at this byte, until `go_on` is set, and is then cut.
        self.stall_at: int | None = None
        self.go_on = threading.Event()
        self.damaged = False
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def server_close(self) -> None:
        self.go_on.set()
        self.shutdown()
        super().server_close()


class _Handler(BaseHTTPRequestHandler):
    server: Hub

    def do_GET(self) -> None:
        hub, token = self.server, self.headers.get("Authorization", "").removeprefix("Bearer ") or None
        api, name, rest = re.fullmatch(
            r"(/api/models)?/([^/]+/[^/]+)(.*)", unquote(urlsplit(self.path).path)
        ).groups()
        hub.tokens.setdefault(name, set()).add(token)
        if name not in hub.repositories or (not api and hub.gates.get(name, token) != token):
            self._send(401, b"{}")
        elif not api:
            self._send_file(name, hub.repositories[name][rest.removeprefix(f"/resolve/{COMMIT}/")])
        elif rest.startswith("/tree/"):
            self._send(200, json.dumps([_entry(*each) for each in hub.repositories[name].items()]).encode())
        else:
            self._send(200, json.dumps({"id": name, "sha": COMMIT}).encode())

    def _send_file(self, name: str, data: bytes) -> None:
        hub = self.server
        start, last = map(int, re.findall(r"[0-9]+", self.headers["Range"]))
        stall = hub.stall_at if hub.stall_at and start < hub.stall_at <= last else None
        piece = data[start : stall or last + 1]
        hub.sent[name] += len(piece)
        self._send(
            206, piece[:-1] + b"?" if hub.damaged and last == len(data) - 1 else piece, last + 1 - start
        )
        if stall:
            hub.go_on.wait()

    def _send(self, status: int, body: bytes, length: int | None = None) -> None:
        with suppress(OSError):
            self.send_response(status)
            self.send_header("Content-Length", str(length or len(body)))
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, *_: object) -> None:
        pass


def _entry(path: str, data: bytes) -> dict[str, object]:
    entry = {
        "type": "file",
        "path": path,
        "size": len(data),
        "oid": hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest(),
    }
    large = {"oid": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 134}
    return entry | ({"lfs": large} if len(data) > 100_000 else {})
