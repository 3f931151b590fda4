"""Bytes that no daemon would write, on every subject that one reads."""

import random

from meshd_protocol import api, codec
from tests.fleet.faults.streams import JOURNAL

SUBJECTS = [
    "meshd.submit",
    "meshd.leader",
    "meshd.picks.1",
    "meshd.echo.x",
    JOURNAL,
    "meshd.store.results.x",
    "meshd.store.object.x.x",
    "meshd.store.snapshot.x.0",
    *(f"meshd.api.{verb}" for verb in (*api.VERBS, "unknown")),
    *(f"meshd.{topic}.{n}" for topic in ("heartbeat", "busy", "inventory", "perf", "lease") for n in "abx"),
]


def noise():
    chance = random.Random(0)
    return [
        *(b"", b"null", b"[]", b'{"job": ', b'{"job": 1e999}', b'{"job": -1, "member": "\\ud800"}'),
        *(b"[" * 5000, b"\x81\xa1v" * 5000, b"\xdf\xff\xff\xff\xff", b"\xff\xfe\x00", b"9" * 5000),
        codec.pack({"v": 99, "member": 3, "epoch": [], "job": 2**70, (1, 2): None}),
        *(chance.randbytes(size) for size in (1, 7, 300, 70_000)),
    ]


def test_arbitrary_bytes_on_every_subject_stop_no_daemon_and_no_job(fleet, hold):
    daemons = fleet.start("a", "b")
    work = hold(fleet, 6)
    work.wait_starts(2)

    with fleet.connect() as connection:
        for data in noise():
            for subject in SUBJECTS:
                connection.publish(subject, data, reply="_INBOX.unread")
        connection.flush()

    work.finish()
    assert all(daemon.running for daemon in daemons)
    # The next leader has to replay whatever was stored.
    fleet.leader().stop()
    assert fleet.run(command=["true"])[0]["ok"]
    assert [daemon.name for daemon in daemons if "Traceback" in daemon.log()] == []
