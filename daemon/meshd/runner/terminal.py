"""Runs a command in a pseudo-terminal, whose other end the daemon gets.

The runner opens it, so that it belongs to the item's account, as programs such as tmux expect.
"""

from __future__ import annotations

import os
import signal
import socket
import subprocess
import termios
from functools import partial

from . import programs
from .commands import CommandCapture, CommandProgram, reap
from .contents import TERMINAL, ContentError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# A daemon that was started in the background ignores some of these, and a child would inherit that.
_KEYBOARD_SIGNALS = (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP, signal.SIGTSTP)


class TerminalProgram(CommandProgram):
    def _item(self, index: int, value: Any, capture: CommandCapture) -> dict[str, Any]:
        # As at the end of a login, whatever it leaves running is killed.
        capture.left_processes = True
        try:
            child = self._start()
        except (OSError, ContentError) as error:
            return {"error": f"the command cannot be started: {error}"}
        ended = reap(child.pid, wait=True)
        assert ended is not None
        child.returncode, peak_memory = ended
        details = {"exit_code": child.returncode, "peak_memory": peak_memory}
        return {**details, "error": programs.describe_exit(child.returncode)} if child.returncode else details

    def _start(self) -> subprocess.Popen[bytes]:
        outer, inner = os.openpty()
        try:
            termios.tcsetwinsize(inner, self._launch["terminal"])
            with socket.socket(fileno=self.contents.ask_for(TERMINAL)) as daemon:
                socket.send_fds(daemon, [b"+"], [outer])
            return subprocess.Popen(self._argv, env=self._env, preexec_fn=partial(_log_in, inner))
        finally:
            os.close(outer)
            os.close(inner)


def _log_in(descriptor: int) -> None:
    for number in _KEYBOARD_SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    os.login_tty(descriptor)
