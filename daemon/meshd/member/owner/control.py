"""The local socket behind `meshd pause` and `meshd resume`: one line of JSON each way."""

import asyncio
import contextlib
import socket
import struct
import sys
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from pathlib import Path
from typing import Literal

from meshd_protocol import codec
from meshd_protocol.errors import MeshdError
from meshd_protocol.models import Wire, Written, validate
from meshd_protocol.units import Duration

SOCKET_NAME = "control.sock"
# `sun_path` holds 104 bytes on macOS and 108 on Linux.
_MAX_ADDRESS_BYTES = 100
_MAX_LINE_BYTES = 4096
_REQUEST_SECONDS = 2
_ANSWER_SECONDS = 15
# Any local user can connect, and must not be able to use up the daemon's descriptors.
_MAX_CALLERS = 64


class ControlRequest(Written):
    verb: Literal["pause", "resume"]
    seconds: Duration | None = None
    # As the owner wrote them. With none, it is about the whole machine.
    devices: list[str] = []


class Answer(Wire):
    member: str | None = None
    # Why the member takes no work, now that the request is carried out.
    unavailable: str | None = None
    # By key, the devices that the request named, and why each is still kept from the fleet.
    devices: dict[str, str | None] = {}
    error: str | None = None


Handler = Callable[[ControlRequest, int], Awaitable[Answer]]


def ask(path: Path, request: ControlRequest) -> Answer:
    """Send a request to the daemon and return its answer. Raises OSError when no daemon answers there."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(_ANSWER_SECONDS)
        with _address(path) as address:
            connection.connect(address)
        connection.sendall(request.model_dump_json().encode() + b"\n")
        with connection.makefile("rb") as lines:
            line = lines.readline(_MAX_LINE_BYTES)
    if not line:
        raise ConnectionResetError("the daemon hung up")
    return validate(Answer, codec.load_json(line))


@contextlib.asynccontextmanager
async def listening(path: Path, mode: int, handle: Handler) -> AsyncIterator[None]:
    """Serve the socket while the context lasts. `handle` gets each request with the user id of its sender."""
    callers = asyncio.Semaphore(_MAX_CALLERS)

    async def converse(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        # Python 3.11 logs a traceback for a handler that is cancelled as the daemon stops.
        with contextlib.closing(writer), contextlib.suppress(OSError, asyncio.CancelledError):
            if not callers.locked():
                async with callers:
                    answer = await _answer(reader, _peer_uid(writer.get_extra_info("socket")), handle)
                writer.write(answer.model_dump_json().encode() + b"\n")

    server = await asyncio.start_unix_server(converse, sock=_bind(path, mode), limit=_MAX_LINE_BYTES)
    try:
        yield
    finally:
        server.close()
        _remove(path)


async def _answer(reader: asyncio.StreamReader, uid: int, handle: Handler) -> Answer:
    try:
        async with asyncio.timeout(_REQUEST_SECONDS):
            request = validate(ControlRequest, codec.load_json(await reader.readline()))
    except MeshdError as error:
        return Answer(error=error.message)
    except ValueError:
        return Answer(error=f"a request is one line of at most {_MAX_LINE_BYTES} bytes")
    return await handle(request, uid)


def _bind(path: Path, mode: int) -> socket.socket:
    _remove(path)
    listener = socket.socket(socket.AF_UNIX)
    try:
        with _address(path) as address:
            listener.bind(address)
        path.chmod(mode)
    except OSError:
        listener.close()
        raise
    return listener


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()


@contextlib.contextmanager
def _address(path: Path) -> Iterator[str]:
    """A name for `path` that fits a socket address: itself, or a way there through a short-lived link."""
    if len(bytes(path)) <= _MAX_ADDRESS_BYTES:
        yield str(path)
        return
    # Not TMPDIR, which may be as long.
    with tempfile.TemporaryDirectory(prefix="meshd-", dir="/tmp") as folder:
        link = Path(folder, "to")
        link.symlink_to(path.absolute().parent)
        yield str(link / path.name)


def _peer_uid(connection: socket.socket) -> int:
    if sys.platform == "linux":
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    else:
        credentials = connection.getsockopt(0, socket.LOCAL_PEERCRED, 76)
    # It is the second field of both `struct ucred` and `struct xucred`.
    return int(struct.unpack_from("II", credentials)[1])
