"""The owner's pauses: which device a request means, and the file that keeps pauses over a restart."""

import math
import re
import time
from collections.abc import Collection, Mapping
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from meshd.base.state_dir import write_private
from meshd_protocol import codec
from meshd_protocol.claims import device_key
from meshd_protocol.errors import MeshdError, invalid
from meshd_protocol.models import Wire, validate
from meshd_protocol.needs import Backend

_DEVICE_NAME = re.compile(r"(?:(?:(?P<member>.+):)?(?P<backend>[^:]+):)?(?P<index>[0-9]{1,9})")
_VERSION = 1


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


class _Pause(Wire):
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
