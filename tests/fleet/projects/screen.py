"""A command in a pseudo-terminal."""

import os
import signal
import termios
import threading
from contextlib import suppress

from tests.fleet.harness import MESHD, PATIENCE, wait_until


class Screen:
    def __init__(self, fleet, *args, size=(24, 80), **options) -> None:
        self._outer, inner = os.openpty()
        termios.tcsetwinsize(inner, size)
        self.settings = termios.tcgetattr(inner)
        self.shown = bytearray()
        env = {"TERM": "xterm", "SHELL": "/bin/bash"}
        self.process = fleet.spawn(
            *MESHD, *args, env=env, start_new_session=False, preexec_fn=lambda: os.login_tty(inner), **options
        )
        os.close(inner)
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    @property
    def text(self) -> str:
        return self.shown.decode(errors="replace").replace("\r\n", "\n")

    @property
    def is_as_it_was(self) -> bool:
        return termios.tcgetattr(self._outer) == self.settings

    def type(self, text: str) -> None:
        data = text.encode()
        while data:
            data = data[os.write(self._outer, data) :]

    def expect(self, text: str) -> None:
        try:
            wait_until(lambda: text in self.text, repr(text))
        except TimeoutError as error:
            raise AssertionError(f"{error}, and saw {self.text[-2000:]!r}") from None

    def resize(self, rows: int, columns: int) -> None:
        termios.tcsetwinsize(self._outer, (rows, columns))

    def hang_up(self) -> None:
        self.process.send_signal(signal.SIGHUP)

    def wait(self) -> int:
        code = self.process.wait(PATIENCE)
        self._reader.join(PATIENCE)
        return code

    def _read(self) -> None:
        with suppress(OSError):
            while data := os.read(self._outer, 1 << 16):
                self.shown += data
