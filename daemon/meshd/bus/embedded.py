"""The bus that meshd starts for itself: a real nats-server on loopback, behind a generated credential."""

import json
import re
import secrets
import threading
from pathlib import Path
from typing import Any, Self

from meshd.base.logs import Logger
from meshd.base.paths import served_bus_file
from meshd.base.state_dir import STATE_VERSION, write_private
from meshd.bus import accounts
from meshd.bus.server import Server, find_server
from meshd.config.bus import loopback_bus
from meshd_protocol.errors import ErrorCode, MeshdError
from meshd_protocol.subjects import Subjects

_LISTENING = re.compile(r"client connections on 127\.0\.0\.1:([0-9]+)$")


def store_in(state_dir: Path) -> Path:
    return state_dir.absolute() / "bus" / "store"


class EmbeddedBus:
    """Runs nats-server during a `with`. Unless private, it keeps its login and store, and clients find it."""

    def __init__(self, state_dir: Path, subjects: Subjects, log: Logger, *, private: bool) -> None:
        self.login: dict[str, Any] = {}
        self.private = private
        self.last_words = ""
        self._store = store_in(state_dir)
        self._folder = self._store.parent
        self._login: dict[str, Any] = {"v": STATE_VERSION, "port": -1, "password": secrets.token_hex(24)}
        self._started_or_failed = threading.Event()
        self._listening = False
        self._subjects = subjects
        self.server = Server(
            self._store,
            self._folder / "nats.conf",
            self._configuration,
            self._on_log_line,
            log.error,
            binary=find_server(),
            durable=not private,
            subjects=subjects,
        )
        self._thread = threading.Thread(target=self._run, name="meshd-bus", daemon=True)

    def __enter__(self) -> Self:
        self._folder.mkdir(mode=0o700, exist_ok=True)
        login_file = self._folder / "login.json"
        if login_file.exists():
            self._login = json.loads(login_file.read_text())
        # Format 1 has the streams in the server's default account, which can export nothing to people.
        unnamed, named = (self._store / "jetstream" / account for account in ("$G", accounts.MEMBERS))
        if unnamed.is_dir() and not named.exists():
            unnamed.rename(named)
        self._thread.start()
        self._started_or_failed.wait()
        if not self._listening:
            raise MeshdError(ErrorCode.UNAVAILABLE, f"nats-server did not start: {self.last_words}")
        if not self.private:
            write_private(login_file, json.dumps(self._login))
            served_bus_file().parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_private(served_bus_file(), json.dumps(self._login))
        settings = loopback_bus(self._login["port"], self._login["password"])
        self.login = {name: getattr(settings, name) for name in settings.model_fields_set}
        return self

    def __exit__(self, *_: object) -> None:
        self.server.stop()
        self._thread.join()

    @property
    def running(self) -> bool:
        """Whether the server runs, or waits for space on its disk."""
        return self._thread.is_alive()

    def _run(self) -> None:
        try:
            self.server.run()
        except (MeshdError, OSError) as error:
            self.last_words = str(error)
        finally:
            self._started_or_failed.set()

    def _on_log_line(self, line: str) -> None:
        self.last_words = line
        if found := _LISTENING.search(line):
            self._login["port"], self._listening = int(found[1]), True
            self._started_or_failed.set()

    def _configuration(self) -> str:
        return (
            f'listen: "127.0.0.1:{self._login["port"]}"\n'
            f"jetstream {{ store_dir: {json.dumps(str(self._store), ensure_ascii=False)} }}\n"
        ) + accounts.render(self._subjects, "meshd", self._login["password"], None, clustered=False)
