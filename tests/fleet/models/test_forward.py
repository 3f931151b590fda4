import os
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

from meshd_protocol import codec
from meshd_protocol.services import TunnelReply, TunnelRequest
from tests.fleet.harness import PATIENCE, wait_until
from tests.fleet.models.calling import ready_on

# Says its member's name, and then echoes.
ECHO = """
import os, socketserver
class Echo(socketserver.BaseRequestHandler):
    def handle(self):
        self.request.sendall(os.environ["MESHD_MEMBER"].encode())
        while data := self.request.recv(65536):
            self.request.sendall(data)
socketserver.ThreadingTCPServer(("127.0.0.1", int(os.environ["MESHD_PORT"])), Echo).serve_forever()
"""


def forward(fleet, **fields):
    job = fleet.submit(command=[sys.executable, "-c", ECHO], replicas=1, name="echo", grace=0.1, **fields)
    process = fleet.start_cli("forward", job)
    return job, process, urlsplit(process.stdout.readline().decode().strip()).port


def exchange(port: int, data: bytes = b"") -> bytes:
    with socket.create_connection(("127.0.0.1", port), PATIENCE) as connection, ThreadPoolExecutor(1) as pool:
        answer = pool.submit(connection.makefile("rb").read)
        connection.sendall(data)
        connection.shutdown(socket.SHUT_WR)
        return answer.result()


def test_a_port_follows_the_replica_carries_bytes_whole_and_ends_with_the_job(pair):
    job, process, port = forward(pair)
    home, data = exchange(port), [os.urandom(2_000_000) for _ in range(3)]
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(exchange, [port] * 3, data)) == [home + each for each in data]
    pair.cli("drain", home.decode())
    assert {exchange(port), home} == {b"a", b"b"}
    pair.api("cancel", job=job)
    assert f"job {job} is cancel".encode() in process.communicate()[1]
    assert process.returncode == 1


def test_a_connection_wakes_an_idle_service(pair):
    job, _, port = forward(pair, idle_after=0.5)
    wait_until(lambda: pair.api("endpoints", job=job)["idle"], "it to fall idle")
    assert exchange(port, b"!") in (b"a!", b"b!")


def test_a_tunnel_needs_the_ticket_and_reaches_only_the_replicas_own_port(pair):
    job, _, _ = forward(pair, members=["a"])
    wait_until(lambda: ready_on(pair, job), "the replica")
    service = pair.api("endpoints", job=job)
    ticket, port = service["ticket"], urlsplit(service["urls"][0]).port

    def opens(ticket: str, port: int) -> bool:
        with pair.connect() as bus:
            bus.subscribe("_INBOX.t")
            bus.publish(
                "meshd.tunnel.a",
                codec.encode(TunnelRequest(ticket=ticket, connection="c", port=port)),
                "_INBOX.t",
            )
            return codec.decode(TunnelReply, bus.receive()[1]).open

    assert [opens("wrong", port), opens(ticket, pair.bus.port), opens(ticket, port)] == [False, False, True]
    assert pair.cli("endpoints", job, "--json").json() == service["urls"]
    assert "is no service" in pair.cli("forward", pair.submit(command=["true"]), code=2).stderr
