"""Runs a nats-server for meshd: the embedded bus, and the installed one.

At each start it sizes the store by its disk, makes its writes durable, and adds the fleet's logins. After a
write has failed on a full disk, the server keeps JetStream off for good, or hangs without a word. So it is
stopped when its disk is full, and started again once there is room.
"""

import os
import re
import secrets
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from meshd.base.state_dir import write_private
from meshd.base.system_files import file_system_of, private_opener
from meshd.bus import accounts, disk
from meshd_protocol.errors import ErrorCode, MeshdError, invalid
from meshd_protocol.limits import MIB
from meshd_protocol.messages import Logins
from meshd_protocol.subjects import Subjects

SYNC_SINCE = (2, 10)
LOGINS_FILE = "logins.json"
_MIN_FREE_TO_RUN, _MIN_FREE_TO_START = 2 * MIB, 8 * MIB
_MIN_POLL_SECONDS, _MAX_POLL_SECONDS = 0.02, 0.5
# The disk is looked at again before a program that writes this much a second could fill it.
_MAX_WRITE_RATE = 2048 * MIB
_RELOAD_SECONDS = 5
_OUT_OF_SPACE = re.compile(r"no space left on device|disk quota exceeded|out of .*resources", re.IGNORECASE)
# The subshell sees end of file however its parent ends, SIGKILL included, and then stops the server.
_DIE_WITH_PARENT = 'exec 3<&0; (read -r _ <&3; kill $$) >/dev/null 2>&1 & exec "$@" </dev/null 3<&-'


def find_server() -> str:
    named = os.environ.get("NATS_SERVER_BIN")
    path = os.pathsep.join([*os.get_exec_path(), "/usr/sbin", str(Path(sys.executable).parent)])
    if found := shutil.which(named or "nats-server", path=path):
        return found
    missing = f"NATS_SERVER_BIN names {named}, which is not a program"
    why = missing if named else "nats-server is not installed"
    fix = "install it with `sudo apt install nats-server` or `brew install nats-server`"
    raise MeshdError(ErrorCode.UNAVAILABLE, f"{why}; {fix}")


def server_version(binary: str) -> tuple[int, ...]:
    output = subprocess.run([binary, "--version"], capture_output=True, text=True).stdout
    if found := re.search(r"(\d+)\.(\d+)\.(\d+)", output):
        return tuple(map(int, found.groups()))
    raise invalid(f"{binary} --version names no version; is it nats-server?")


def durability_gap(version: tuple[int, ...], store: Path) -> str | None:
    """Say why a power cut could lose acknowledged work, and after a semicolon the fix. None if it cannot."""
    kind = file_system_of(store)
    if kind in ("tmpfs", "ramfs"):
        return f"{store} is in memory ({kind}), so a power cut loses every job; keep the store on a disk"
    if version >= SYNC_SINCE or disk.can_be_synchronous(store):
        return None
    return (
        f"nats-server {'.'.join(map(str, version))} on {kind} can lose the latest jobs in a power cut; "
        f"install nats-server 2.10.27 or later, or keep {store} on ext4 or xfs"
    )


def check_store(configuration: str, store: Path) -> None:
    """Refuse a single server's store for a cluster, and the reverse: jobs would be lost or run again."""
    wanted = "several" if accounts.is_clustered(configuration) else "one"
    if (found := disk.store_kind(store)) not in (None, wanted):
        hosts = {"one": "one host", "several": "several hosts"}
        raise invalid(
            f"{store} holds the jobs of a bus of {hosts[found or '']}, and this configuration is for "
            f"{hosts[wanted]}; keep the old configuration, and use `meshd bus grow` to add hosts"
        )


@dataclass(eq=False)
class Server:
    """Supervises one nats-server process. Its configuration is completed, and written to `file`."""

    _store: Path
    _file: Path
    _configuration: Callable[[], str]
    _on_log_line: Callable[[str], None]
    _warn: Callable[[str], None]
    binary: str
    durable: bool = True
    subjects: Subjects = field(default_factory=Subjects)

    def __post_init__(self) -> None:
        self._stopping = threading.Event()
        self._lock = threading.RLock()
        self._process: subprocess.Popen[bytes] | None = None
        # Kept with the store, so that people get in before any daemon leads.
        self._logins_file = self._store / LOGINS_FILE
        self.logins, self.has_shared_login, self.urls = Logins(), False, list[str]()
        self.supervisor_password = secrets.token_hex(24)
        # The configuration that it was started with, without the people. A reload may change nothing else.
        self._started_with = ""
        self._reloaded = threading.Event()

    def run(self) -> int:
        """Run the server until it is stopped or ends by itself, and return its exit code."""
        warned = False
        while not self._stopping.is_set():
            if disk.free_bytes(self._store) >= _MIN_FREE_TO_START:
                if (code := self._run_once()) is not None:
                    return code
                warned = False
            if not warned:
                warned = True
                self._warn(f"the disk that holds {self._store} is full; the bus resumes when it has room")
            self._stopping.wait(_MAX_POLL_SECONDS)
        return 0

    def stop(self) -> None:
        self._stopping.set()
        with self._lock:
            if self._process:
                self._process.send_signal(signal.SIGINT)

    def let_in(self, logins: Logins) -> None:
        """Has the running server take these logins, and cut off everyone else."""
        try:
            with self._lock:
                write_private(self._logins_file, logins.model_dump_json())
                self._write_configuration(logins)
            # A new account's imports work only after a second reload.
            if self._reload() and self._reload():
                self.logins = logins
        except OSError as error:
            self._warn(f"the logins cannot be written: {error}")

    def _reload(self) -> bool:
        self._reloaded.clear()
        if self._process:
            self._process.send_signal(signal.SIGHUP)
        return self._reloaded.wait(_RELOAD_SECONDS)

    def _run_once(self) -> int | None:
        """Run the server once. Return its exit code, or None if it ran out of space."""
        with self._lock:
            if self._stopping.is_set():
                return 0
            self._prepare()
            process = self._process = subprocess.Popen(
                ["/bin/sh", "-c", _DIE_WITH_PARENT, "sh", self.binary, "-c", str(self._file)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                # That is how the daemon tells its server's load from the owner's.
                cwd=self._file.parent,
            )
        out_of_space, ended = threading.Event(), threading.Event()

        def halt() -> None:
            out_of_space.set()
            # At once, so that it answers nothing from a store that is half switched off.
            process.kill()

        threading.Thread(target=self._watch_disk, args=(halt, ended), daemon=True).start()
        with process:
            for data in process.stdout or ():
                self._on_log_line(line := data.decode(errors="replace").rstrip())
                if "[INF]" not in line and _OUT_OF_SPACE.search(line):
                    halt()
                elif "[INF] Reloaded server configuration" in line:
                    self._reloaded.set()
        ended.set()
        return None if out_of_space.is_set() else process.returncode

    def _watch_disk(self, when_full: Callable[[], None], ended: threading.Event) -> None:
        while (free := disk.free_bytes(self._store)) >= _MIN_FREE_TO_RUN:
            if ended.wait(min(max(_MIN_POLL_SECONDS, free / _MAX_WRITE_RATE), _MAX_POLL_SECONDS)):
                return
        when_full()

    def _prepare(self) -> None:
        self._store.mkdir(mode=0o700, parents=True, exist_ok=True)
        text = self._configuration()
        check_store(text, self._store)
        added = {"max_file_store": str(disk.grant_for_store(self._store))}
        if self.durable:
            version = server_version(self.binary)
            if gap := durability_gap(version, self._store):
                self._warn(gap)
            if version >= SYNC_SINCE:
                added["sync_interval"] = "always"
            if disk.can_be_synchronous(self._store):
                disk.set_synchronous(self._store, wanted=version < SYNC_SINCE)
        self._started_with = _with_defaults(text, added)
        self.has_shared_login, self.urls = accounts.has_shared_login(text), accounts.server_urls(text)
        if self._logins_file.exists():
            self.logins = Logins.model_validate_json(self._logins_file.read_bytes())
        self._write_configuration(self.logins)

    def _write_configuration(self, logins: Logins) -> None:
        text = self._started_with
        if accounts.members_login(text):
            text = accounts.with_logins(text, logins, self.subjects, self.supervisor_password)
        with open(self._file, "w", encoding="utf-8", opener=private_opener) as file:
            file.write(text)


def _with_defaults(configuration: str, added: dict[str, str]) -> str:
    """Add to the `jetstream` block the settings that the configuration does not give itself."""
    lines = [
        f"\n  {key}: {value}"
        for key, value in added.items()
        if not re.search(rf"(?m)^[^#]*?\b{key}\b", configuration)
    ]
    opening = r"(?m)^jetstream\s*:?\s*\{"
    text = re.sub(opening, lambda found: found[0] + "".join(lines) + "\n", configuration)
    # A chunk can take a slow link longer than the usual ten seconds.
    return text if "write_deadline" in text else f'{text}\nwrite_deadline: "2m"\n'
