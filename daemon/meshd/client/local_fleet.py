"""A private bus and one member, in a process that cleans up after itself when this one ends."""

import json
import subprocess
import sys
from typing import Any, Self

from meshd_protocol.errors import ErrorCode, MeshdError


class LocalFleet:
    """A private fleet that starts in the background. A client that is given it stops it on closing."""

    def __init__(self) -> None:
        # Once it has stopped: whether it had to kill a runner that did not exit.
        self.cut_short = False
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "meshd.serve.local"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def login(self) -> dict[str, Any]:
        """Waits until the bus is up, and returns its settings. The client calls it, once."""
        assert self._process.stdout is not None
        line = self._process.stdout.readline() or b'{"error": "it ended without a word"}'
        answer: dict[str, Any] = json.loads(line)
        if "error" in answer:
            raise MeshdError(ErrorCode.UNAVAILABLE, f"the local fleet did not start: {answer['error']}")
        return answer

    def stop(self) -> None:
        if self._process.returncode is None:
            # A signal as well as end of file: a fork of this process may hold the pipe open.
            self._process.terminate()
            self.cut_short = b'"cut_short"' in self._process.communicate()[0]
