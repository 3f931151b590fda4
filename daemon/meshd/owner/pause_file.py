"""The owner's pause, kept in the state directory. Lengths are seconds: 0 is no pause, infinity has no end."""

import math
import time
from pathlib import Path

from meshd.state_dir import write_private
from meshd_protocol import codec
from meshd_protocol.errors import MeshdError, invalid
from meshd_protocol.models import Wire, validate

_VERSION = 1


class _Pause(Wire):
    v: int
    # Only the wall clock outlasts a reboot.
    since: float = 0
    seconds: float | None = None


class PauseFile:
    def __init__(self, state_dir: Path) -> None:
        self._path = state_dir / "pause.json"

    def remaining(self) -> float:
        try:
            pause = validate(_Pause, codec.load_json(self._path.read_bytes()))
        except FileNotFoundError:
            return 0
        except (OSError, MeshdError) as error:
            raise invalid(f"{self._path}: {error}") from None
        if pause.v > _VERSION:
            raise invalid(f"{self._path} has format version {pause.v} and this daemon knows {_VERSION}")
        if pause.seconds is None:
            return math.inf
        # A clock that was set back does not lengthen it.
        return max(0, pause.seconds - max(0, time.time() - pause.since))

    def keep(self, seconds: float) -> None:
        if seconds:
            pause = _Pause(v=_VERSION, since=time.time(), seconds=None if math.isinf(seconds) else seconds)
            write_private(self._path, pause.model_dump_json())
        else:
            self._path.unlink(missing_ok=True)
