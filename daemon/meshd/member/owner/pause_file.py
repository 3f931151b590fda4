"""The owner's pauses, in the state directory. Lengths are seconds: 0 is no pause, infinity has no end."""

import math
import time
from collections.abc import Mapping
from pathlib import Path

from meshd.base.state_dir import write_private
from meshd_protocol import codec
from meshd_protocol.errors import MeshdError, invalid
from meshd_protocol.models import Wire, validate

_VERSION = 1


class _Pause(Wire):
    v: int
    # Only the wall clock outlasts a reboot.
    since: float = 0
    # None has no end.
    seconds: float | None = None
    devices: dict[str, float | None] = {}


class PauseFile:
    def __init__(self, state_dir: Path) -> None:
        self._path = state_dir / "pause.json"

    def remaining(self) -> tuple[float, dict[str, float]]:
        """Of the machine's pause, and of each device's by its key."""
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

    def keep(self, seconds: float, devices: Mapping[str, float]) -> None:
        paused = {key: _written(each) for key, each in devices.items() if each > 0}
        if seconds > 0 or paused:
            pause = _Pause(v=_VERSION, since=time.time(), seconds=_written(seconds), devices=paused)
            write_private(self._path, pause.model_dump_json())
        else:
            self._path.unlink(missing_ok=True)


def _written(seconds: float) -> float | None:
    return None if seconds == math.inf else max(0, seconds)
