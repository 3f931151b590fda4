"""Keeps the machine from suspending while items run."""

import math
import subprocess

from meshd.base.clock import now
from meshd.base.logs import Logger

_COMMAND = ("systemd-inhibit", "--what=sleep:idle", "--who=meshd", "--why=It runs the fleet's items", "cat")
# Between a refusal and the next try.
_PAUSE_SECONDS = 600


class SleepInhibitor:
    """Holds logind's lock through a child, which ends when its input closes: also if the daemon dies."""

    def __init__(self, log: Logger) -> None:
        self._log = log
        self._child: subprocess.Popen[bytes] | None = None
        self._refused_at = -math.inf

    def hold(self, wanted: bool) -> None:
        """Call it now and then."""
        if child := self._child:
            assert child.stdin
            assert child.stderr
            if child.poll() is not None:
                with child:
                    if child.returncode:
                        self._note_refusal(child.stderr.read().decode(errors="replace").strip())
                self._child = None
            elif not wanted:
                child.stdin.close()
        elif wanted and now() > self._refused_at + _PAUSE_SECONDS:
            try:
                self._child = subprocess.Popen(_COMMAND, stdin=subprocess.PIPE, stderr=subprocess.PIPE)
            except OSError as error:
                self._note_refusal(str(error))

    def _note_refusal(self, why: str) -> None:
        self._refused_at = now()
        self._log.warning("cannot keep the machine awake; run `sudo meshd install` again", why=why)
