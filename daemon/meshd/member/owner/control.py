"""The daemon's end of its control socket, for `pause`, `resume`, logins and restarts; and the pause file."""

import asyncio
import contextlib
import math
import re
import socket
import struct
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping
from pathlib import Path
from typing import Any, Literal

from pydantic import TypeAdapter, ValidationError

from meshd.base.control_socket import exchange, short_address
from meshd.base.state_dir import write_private
from meshd_protocol import codec
from meshd_protocol.errors import MeshdError, invalid
from meshd_protocol.models import InputModel, WireModel, validate
from meshd_protocol.resources import Backend, device_key
from meshd_protocol.units import Duration

SOCKET_NAME = "control.sock"
_MAX_LINE_BYTES = 4096
_REQUEST_SECONDS = 2
# Any local user can connect, and must not be able to use up the daemon's descriptors.
_MAX_CALLERS = 64
_DEVICE_NAME = re.compile(r"(?:(?:(?P<member>.+):)?(?P<backend>[^:]+):)?(?P<index>[0-9]{1,9})")
_VERSION = 1


class ControlRequest(InputModel):
    verb: Literal["pause", "resume", "login", "finish"]
    seconds: Duration | None = None
    # As the owner wrote them. With none, it is about the whole machine.
    devices: list[str] = []


class ControlReply(WireModel):
    member: str | None = None
    # Why the member takes no work, now that the request is carried out.
    unavailable: str | None = None
    # By key, the devices that the request named, and why each is still kept from the fleet.
    devices: dict[str, str | None] = {}
    # For `login`, in the form of `client.toml`.
    address: dict[str, Any] | None = None
    # For `finish`: by job, whose it is and in how many slots it runs, of those that a restart would set back.
    unfinished: dict[int, tuple[str | None, int]] = {}
    error: str | None = None
    code: str | None = None


Handler = Callable[[ControlRequest, int], Awaitable[ControlReply]]


def send_request(path: Path, request: ControlRequest) -> ControlReply:
    """Send a request to the daemon and return its answer. Raises OSError when no daemon answers there."""
    return validate(ControlReply, codec.load_json(exchange(path, request.model_dump_json())))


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


async def _answer(reader: asyncio.StreamReader, uid: int, handle: Handler) -> ControlReply:
    try:
        async with asyncio.timeout(_REQUEST_SECONDS):
            request = validate(ControlRequest, codec.load_json(await reader.readline()))
    except MeshdError as error:
        return ControlReply(error=error.message)
    except ValueError:
        return ControlReply(error=f"a request is one line of at most {_MAX_LINE_BYTES} bytes")
    return await handle(request, uid)


def _bind(path: Path, mode: int) -> socket.socket:
    _remove(path)
    listener = socket.socket(socket.AF_UNIX)
    try:
        with short_address(path) as address:
            listener.bind(address)
        path.chmod(mode)
    except OSError:
        listener.close()
        raise
    return listener


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()


def _peer_uid(connection: socket.socket) -> int:
    if sys.platform == "linux":
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    else:
        credentials = connection.getsockopt(0, socket.LOCAL_PEERCRED, 76)
    # It is the second field of both `struct ucred` and `struct xucred`.
    return int(struct.unpack_from("II", credentials)[1])


def resolve_device(name: str, member: str, keys: Collection[str]) -> str:
    """The one of `keys` that a name such as `0`, `cuda:0` or `ws1:cuda:0` means."""
    match = _DEVICE_NAME.fullmatch(name.strip())
    if not match:
        raise invalid(f"{name[:80]!r} is not a device such as 0, cuda:0 or {member}:cuda:0")
    if match["member"] not in (None, member):
        raise invalid(f"{name[:80]!r} is not on this machine, which is {member}; run the command there")
    index = int(match["index"])
    backends = [_backend(match["backend"])] if match["backend"] else {key.split(":")[0] for key in keys}
    meant = sorted(key for backend in backends if (key := device_key(backend, index)) in keys)
    if len(meant) > 1:
        raise invalid(f"{member} has several devices numbered {index}; name one of {', '.join(meant)}")
    if not meant:
        present = ", ".join(sorted(keys, key=lambda key: (key.split(":")[0], len(key), key))) or "none"
        raise invalid(f"{member} has no device {name[:80]!r}; it has {present}")
    return meant[0]


def _backend(name: str) -> str:
    try:
        return TypeAdapter[str](Backend).validate_python(name)
    except ValidationError:
        return name


class _Pause(WireModel):
    v: int
    # Only the wall clock outlasts a reboot.
    since: float = 0
    # None has no end.
    seconds: float | None = None
    devices: dict[str, float | None] = {}


class PauseFile:
    """The pauses in the state directory. Lengths are seconds: 0 is no pause, and infinity has no end."""

    def __init__(self, state_dir: Path) -> None:
        self._path = state_dir / "pause.json"

    def remaining(self) -> tuple[float, dict[str, float]]:
        """The seconds that are left of the machine's pause, and of each device's by its key."""
        try:
            pause = validate(_Pause, codec.load_json(self._path.read_bytes()))
        except FileNotFoundError:
            return 0, {}
        except (OSError, MeshdError) as error:
            raise invalid(f"{self._path}: {error}") from None
        if pause.v > _VERSION:
            raise invalid(f"{self._path} has format version {pause.v} and this daemon knows {_VERSION}")
        # A clock that was set back does not lengthen it.
        passed = max(0, time.time() - pause.since)

        def left(seconds: float | None) -> float:
            return math.inf if seconds is None else max(0, seconds - passed)

        return left(pause.seconds), {key: left(seconds) for key, seconds in pause.devices.items()}

    def save(self, seconds: float, devices: Mapping[str, float]) -> None:
        paused = {key: _stored(each) for key, each in devices.items() if each > 0}
        if seconds > 0 or paused:
            pause = _Pause(v=_VERSION, since=time.time(), seconds=_stored(seconds), devices=paused)
            write_private(self._path, pause.model_dump_json())
        else:
            self._path.unlink(missing_ok=True)


def _stored(seconds: float) -> float | None:
    return None if seconds == math.inf else max(0, seconds)
