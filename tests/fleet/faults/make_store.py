"""Writes this version's store fixture: `python -m tests.fleet.faults.make_store`.

Run it once after raising STORE_VERSION. The fixtures of earlier versions are never rewritten.
"""

import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from meshd_protocol.journal import STORE_VERSION
from meshd_protocol.messages import Heartbeat
from tests.fleet.faults import streams
from tests.fleet.harness import Fleet, Json, wait_until

PROGRAM = ["sh", "-c", 'case $0 in block) sleep 600;; fail) exit 3;; esac; echo "old $0"', "{}"]


def written_store(fleet: Fleet) -> Json:
    """A snapshot with a finished job in it, then an open job and a submission that no leader has read."""
    (daemon,) = fleet.start("a", programs={"p": {"command": PROGRAM}})
    (gone,) = fleet.start("gone")
    fleet.api("cordon", member="gone")
    gone.stop()
    finished = fleet.submit(program="p", inputs=["x", "fail", {"k": 1}], idempotency_key="kept")
    records = fleet.records(finished)
    with fleet.connect() as connection:
        rejected = connection.request("meshd.submit", b"not a job")["seq"]
    upload = fleet.api("upload", offset=0, inputs=["x", "y", "block", "z"])["upload"]
    streams.force_snapshot(fleet, "a")

    opened = fleet.submit(program="p", upload=upload)
    wait_until(lambda: fleet.status(opened)["succeeded"] == 2, "the open job to block")
    member = streams.next_message(fleet, "meshd.heartbeat.a", Heartbeat).member
    daemon.kill()
    with fleet.connect() as connection:
        unread = connection.request("meshd.submit", {"program": "p"})["seq"]
    return {
        "jobs": {"finished": finished, "rejected": rejected, "open": opened, "unread": unread},
        "finished_records": records,
        "member": member.model_dump(),
        "state_dir": {path.name: path.read_text() for path in daemon.state_dir.iterdir() if path.is_file()},
        "streams": streams.dump(fleet),
    }


if __name__ == "__main__":
    target = Path(__file__).with_name("stores") / f"v{STORE_VERSION}.json"
    if target.exists():
        sys.exit(f"{target} exists, and later versions have to open it as it is")
    with TemporaryDirectory() as folder, Fleet(Path(folder)) as fleet:
        target.write_text(json.dumps(written_store(fleet), indent=1) + "\n")
