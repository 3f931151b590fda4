"""Starts a gateway or a forwarded port, and calls it as any HTTP client would."""

import json
import sys
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPResponse
from pathlib import Path
from subprocess import Popen
from urllib.parse import urlsplit

from tests.fleet.harness import PATIENCE, Fleet, Json, Sandbox

# It fits on any CPU, and nothing is read.
TINY = {"engine": "llama.cpp", "layers": 1, "layer_bytes": 1, "cpu_offload": True}
CHAT = "/v1/chat/completions"


def chat_engine(gates: Path) -> Json:
    return {"llama.cpp": [sys.executable, Path(__file__).with_name("chat_engine.py"), gates]}


def request(url: str, path: str, key: str | None, body: object = None) -> HTTPResponse:
    connection = HTTPConnection(urlsplit(url).netloc, timeout=PATIENCE)
    data = body if body is None or isinstance(body, bytes) else json.dumps(body)
    headers = {"Connection": "close"} | ({"Authorization": f"Bearer {key}"} if key else {})
    connection.request("GET" if body is None else "POST", path, data, headers)
    return connection.getresponse()


@dataclass
class Gateway:
    process: Popen
    url: str
    key: str

    @classmethod
    def start(cls, sandbox: Sandbox, **options) -> "Gateway":
        process = sandbox.start_cli("gateway", "--listen", "127.0.0.1:0", **options)
        url, key = (process.stdout.readline().decode().strip() for _ in range(2))
        return cls(process, url, key.removeprefix("MESHD_GATEWAY_KEY="))

    def ask(self, model: str, **body) -> HTTPResponse:
        return request(self.url, CHAT, self.key, {"model": model} | body)

    def answer(self, model: str, **body) -> Json:
        with self.ask(model, **body) as response:
            assert response.status == 200, response.read()
            return json.load(response)

    def models(self) -> dict[str, Json]:
        with request(self.url, "/v1/models", self.key) as response:
            return {each["id"]: each for each in json.load(response)["data"]}


def ready_on(fleet: Fleet, job: int) -> list[str]:
    return sorted(each["member"] for each in fleet.api("endpoints", job=job)["endpoints"] if each["ready"])
