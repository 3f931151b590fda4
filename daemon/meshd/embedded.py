"""The bus that meshd starts for itself: a real nats-server on loopback, behind a generated credential."""

import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, Self

from meshd.bus.settings import loopback_bus
from meshd.places import served_bus_file
from meshd.state_dir import STATE_VERSION, write_private
from meshd_protocol.errors import ErrorCode, MeshdError

_START_SECONDS = 60.0
# The subshell sees end of file however its parent ends, SIGKILL included, and then stops the server.
_TETHERED = 'exec 3<&0; (read -r _ <&3; kill $$) >/dev/null 2>&1 & exec "$@" </dev/null 3<&-'


def find_server() -> str:
    named = os.environ.get("NATS_SERVER_BIN")
    path = os.pathsep.join([*os.get_exec_path(), "/usr/sbin", str(Path(sys.executable).parent)])
    if found := shutil.which(named or "nats-server", path=path):
        return found
    missing = (
        f"NATS_SERVER_BIN names {named}, which is not a program" if named else "nats-server is not installed"
    )
    raise MeshdError(
        ErrorCode.UNAVAILABLE,
        f"{missing}; install it with `sudo apt install nats-server` or `brew install nats-server`",
    )


class EmbeddedBus:
    """Unless it is private, it keeps its port, credential and store, and this user's clients find it."""

    def __init__(self, folder: Path, *, private: bool) -> None:
        self.login: dict[str, Any] = {}
        self._binary = find_server()
        self._folder = folder.absolute()
        self.private = private
        self._log = self._folder / "nats.log"

    def __enter__(self) -> Self:
        self._folder.mkdir(mode=0o700, exist_ok=True)
        kept = self._folder / "login.json"
        fresh = {"v": STATE_VERSION, "port": -1, "password": secrets.token_hex(24)}
        login: dict[str, Any] = json.loads(kept.read_text()) if kept.exists() else fresh
        write_private(self._folder / "nats.conf", self._configuration(login))
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                ["/bin/sh", "-c", _TETHERED, "sh", self._binary, "-c", str(self._folder / "nats.conf")],
                cwd=self._folder,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        login["port"] = self._await_port()
        if not self.private:
            write_private(kept, json.dumps(login))
            served_bus_file().parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_private(served_bus_file(), json.dumps(login))
        settings = loopback_bus(login["port"], login["password"])
        self.login = {name: getattr(settings, name) for name in settings.model_fields_set}
        return self

    def __exit__(self, *_: object) -> None:
        self._process.communicate()

    @property
    def running(self) -> bool:
        return self._process.poll() is None

    def last_words(self) -> str:
        return "".join(self._log.read_text(errors="replace").strip().splitlines()[-1:])

    def _configuration(self, login: dict[str, Any]) -> str:
        synced = not self.private and self._version() >= (2, 10)
        return (
            f'listen: "127.0.0.1:{login["port"]}"\n'
            f'authorization {{ user: meshd, password: "{login["password"]}" }}\n'
            f'jetstream {{ store_dir: "store"{", sync_interval: always" * synced} }}\n'
        )

    def _version(self) -> tuple[int, ...]:
        said = subprocess.run([self._binary, "--version"], capture_output=True, text=True).stdout
        return tuple(map(int, re.findall(r"[0-9]+", said)[:2]))

    def _await_port(self) -> int:
        give_up = time.monotonic() + _START_SECONDS
        while self.running and time.monotonic() < give_up:
            if found := re.search(rb"client connections on 127\.0\.0\.1:([0-9]+)\n", self._log.read_bytes()):
                return int(found[1])
            time.sleep(0.005)
        self._process.communicate()
        raise MeshdError(ErrorCode.UNAVAILABLE, f"nats-server did not start: {self.last_words()}")
