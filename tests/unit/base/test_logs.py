import socket
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import pytest

from meshd.base.logs import make_logger
from meshd.base.systemd import JournaldWriter, Notifier


@pytest.fixture
def listener(tmp_path_factory: pytest.TempPathFactory) -> Iterator[socket.socket]:
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as server:
        server.bind(str(tmp_path_factory.mktemp("s") / "s"))
        server.setblocking(False)
        yield server


@pytest.fixture
def log(listener: socket.socket):
    return make_logger("info", "text", JournaldWriter(listener.getsockname()))


def datagrams(listener: socket.socket) -> list[bytes]:
    found = []
    with suppress(BlockingIOError):
        while True:
            found.append(listener.recv(1 << 20))
    return found


def entries(listener: socket.socket) -> list[dict[str, str]]:
    """As journald reads them."""
    found = []
    for data in datagrams(listener):
        found.append(fields := {})
        while data:
            line, _, data = data.partition(b"\n")
            name, equals, value = line.partition(b"=")
            if not equals:
                size = int.from_bytes(data[:8], "little")
                value, data = data[8 : 8 + size], data[9 + size :]
            assert name.decode() not in fields
            fields[name.decode()] = value.decode()
    return found


def test_an_entry_has_a_readable_message_a_priority_and_fields(log, listener):
    log.debug("lease refused")
    log.warning("items failed", job=7, error="exit code 1", reason=None)
    assert entries(listener) == [
        {
            "PRIORITY": "4",
            "SYSLOG_IDENTIFIER": "meshd",
            "MESSAGE": "items failed job=7 error='exit code 1'",
            "MESHD_EVENT": "items failed",
            "MESHD_JOB": "7",
            "MESHD_ERROR": "exit code 1",
        }
    ]


@pytest.mark.parametrize("text", ["x\nMESHD_JOB=8\nPRIORITY=0", "\x1b[2J\r", "\udcff\0", "\u202egpj.exe"])
def test_a_users_text_forges_no_field_and_acts_on_no_terminal(log, listener, text):
    log.info("program output", job=7, line=text)
    [entry] = entries(listener)
    assert (entry["MESHD_JOB"], entry["PRIORITY"]) == ("7", "6")
    assert all(value.isprintable() for value in entry.values())


def test_a_huge_value_is_cut_and_not_lost(log, listener):
    log.info("program output", line="é" * 10**6, job=7)
    assert entries(listener)[0]["MESHD_JOB"] == "7"


def test_a_password_in_a_url_is_not_logged_even_in_a_traceback(log, listener):
    url = "nats://member:hunter@2@bus1:4222"
    log.error("failed", why=f"cannot reach {url}", exc_info=ValueError(url))
    [entry] = entries(listener)
    assert "ValueError: nats://bus1:4222" in entry["MESSAGE"]
    assert "hunter" not in str(entry)


def test_a_stalled_journald_blocks_nothing_and_the_loss_is_counted(log, listener):
    for _ in range(2000):
        log.info("program output", line="x" * 10_000)
    kept = len(entries(listener))
    log.info("back")
    notice, back = entries(listener)
    assert (int(notice["MESHD_DROPPED"]), back["MESSAGE"]) == (2000 - kept, "back")


def test_systemd_hears_each_change_once_and_no_forged_assignment(listener):
    notifier = Notifier({"NOTIFY_SOCKET": listener.getsockname()})
    notifier.ready()
    notifier.status("a\nMAINPID=1")
    notifier.status("a\nMAINPID=1")
    notifier.watchdog()
    notifier.stopping()
    assert datagrams(listener) == [b"READY=1", b"STATUS=a MAINPID=1", b"WATCHDOG=1", b"STOPPING=1"]


def test_a_missing_or_deaf_systemd_harms_nothing(listener, tmp_path: Path):
    for address in ("", str(tmp_path / "gone"), listener.getsockname()):
        notifier = Notifier({"NOTIFY_SOCKET": address})
        for _ in range(2000):
            notifier.watchdog()
    assert 0 < len(datagrams(listener)) <= 2000
