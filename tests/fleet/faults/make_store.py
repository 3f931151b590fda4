"""Writes this version's store fixture: `python -m tests.fleet.faults.make_store`.

Run it after raising STORE_VERSION. The fixture of a version that has been released is never rewritten.
"""

import asyncio
import base64
import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from meshd.client.discovery import Address
from meshd.setup import backups
from meshd.setup.access import open_store
from meshd_protocol import codec
from meshd_protocol.journal import STORE_VERSION
from meshd_protocol.membership import MemberLogins
from meshd_protocol.messages import Heartbeat, LoginsHeld
from tests.fleet.faults import streams
from tests.fleet.harness import Connection, Fleet, Json, wait_until


def script(text: str) -> Json:
    return {"command": ["sh", "-c", text, "{}"]}


EVERYWHERE = {
    "p": script('case $0 in block) sleep 600;; fail) echo why >&2; exit 3;; esac; echo "old $0"'),
    "files": script("cp sent.txt out.txt; head -c 600000 /dev/zero"),
    "long": script("yes | head -c 1100000"),
    "ranks": script('[ "$MESHD_RANK" = 0 ]'),
}
# Only the member that leaves has these, so their jobs are still open in the store.
ELSEWHERE = {
    "saving": script('echo saved > "$MESHD_CHECKPOINT/state"; echo started; sleep 600'),
    "crashing": script("echo crashed; exit 1"),
    "broken": {"command": ["/absent"]},
}


def ended(fleet: Fleet, **document: object) -> int:
    return fleet.wait(fleet.submit(**document))["id"]


def before_the_snapshot(fleet: Fleet) -> Json:
    sha256 = fleet.api("upload", data=base64.b64encode(b"sent\n").decode())["sha256"]
    send = [{"path": "sent.txt", "sha256": sha256}]
    jobs = {
        "finished": ended(fleet, program="p", inputs=["x", "fail", {"k": 1}], idempotency_key="kept"),
        "files": ended(fleet, program="files", send=send, collect=["out.txt"]),
        "long": ended(fleet, program="long"),
        "service": fleet.submit(program="crashing", replicas=1),
        "saving": fleet.submit(program="saving", checkpoint=True, send=send),
    }
    with fleet.connect() as connection:
        jobs["rejected"] = connection.request("meshd.submit", b"not a job")["seq"]
    for job in ("service", "saving"):
        wait_until(lambda job=job: fleet.api("logs", job=jobs[job])["entries"], f"{job} to print")
    return jobs


def after_the_snapshot(fleet: Fleet, service: int, spare: int) -> Json:
    """Every kind of journal record."""
    with fleet.connect() as connection:
        connection.request("meshd.submit", {"program": "p", "idempotency_key": "kept"})
    fleet.api("forget", job=spare, keep_status=True)
    earlier = ended(fleet, program="p", inputs=["y", "fail"], attempts=1)
    retry = fleet.wait(fleet.api("retry", job=earlier)["job"])["id"]
    fleet.api("forget", job=earlier)
    fleet.records(retry)
    gang = ended(fleet, program="ranks", gang=2, attempts=1)
    for _ in range(2):
        ended(fleet, program="broken", members=["gone"])
    ended(fleet, program="p", members=["absent"], deadline=2)
    timed_out = ended(fleet, program="p", inputs=["block"], timeout=0.2)
    unattended = fleet.submit(program="p", inputs=["held"], members=["a"], attached=True, after_any=[service])
    wait_until(lambda: "silent" in (fleet.status(unattended)["reason"] or ""), "the job to be held")
    appended = fleet.submit(program="p", open=True)
    fleet.api("append", job=appended, inputs=["read"])
    cursor = fleet.api("results", job=appended, wait=30)["cursor"]
    fleet.api("append", job=appended, inputs=["unread"], key="second")
    fleet.api("results", job=appended, wait=30, cursor=cursor, discard=cursor)
    fleet.api("close", job=appended)
    fleet.wait(appended)
    first = fleet.submit(program="files", inputs=["a", "b"], scratch=True, after_any=[service])
    fleet.api("cancel", job=first, index=1)
    fleet.api("update", job=first, priority=1)
    fleet.api("hold", job=first)
    stage = fleet.submit(program="p", after_each=first)
    idle = fleet.submit(program="p", replicas=1, idle_after=0.2, members=["a"])
    wait_until(lambda: fleet.api("endpoints", job=idle)["idle"], "the service to fall idle")
    fleet.api("drain", member="gone", timeout=0)
    wait_until(lambda: fleet.members()["gone"]["slots"] == 0, "the member to be empty")
    fleet.daemons["gone"].stop()
    return {
        "retry": retry,
        "gang": gang,
        "timed_out": timed_out,
        "unattended": unattended,
        "appended": appended,
        "held": first,
        "stage": stage,
    }


def machines(fleet: Fleet, connection: Connection) -> None:
    """No server takes the logins, so these requests are recorded, and then answered with an error."""
    hashed = {"password_hash": "$2b$04$" + "a" * 53}
    for name, expires in (("kept", "24h"), ("revoked", "24h"), ("forgotten", "24h"), ("expired", 0.1)):
        connection.request("meshd.api.invite", {"id": name, "expires": expires, **hashed})
        connection.request(f"meshd.from.invitation%3A{name}.api.join", {"member": name, **hashed})
    connection.request("meshd.api.member_revoke", {"member": "revoked"})
    fleet.api("member_forget", member="forgotten")


def people(fleet: Fleet) -> Json:
    """This bus has no accounts, so these are the subjects that one with accounts would use."""
    with fleet.connect() as connection:
        connection.publish("meshd.logins.held", codec.encode(LoginsHeld(server="bus", digest="none")))
        connection.request("meshd.api.user_add", {"user": "ann"})
        fleet.api("user_set", user="ann", max_cpus=1)
        machines(fleet, connection)
        sent = connection.request("meshd.from.ann.api.upload", {"data": base64.b64encode(b"hers\n").decode()})
        document = {"program": "files", "send": [{"path": "sent.txt", "sha256": sent["sha256"]}]}
        job = fleet.wait(connection.request("meshd.from.ann.api.submit", document)["job"])["id"]
        connection.subscribe(streams.JOURNAL)
        while b"usage" not in connection.receive(timeout=90)[1]:
            pass
    return {"anns": job}


async def end_a_restore(fleet: Fleet) -> None:
    async with open_store(Address(bus={"servers": [fleet.url]})) as store:
        await backups._reopen_with(store, backups._Kept(logins=MemberLogins(), people=[], replicas=1))


def written_store(fleet: Fleet) -> Json:
    (daemon,) = fleet.start("a", programs=EVERYWHERE)
    fleet.start("gone", cpus=3, programs=EVERYWHERE | ELSEWHERE, election={"eligible": False})
    jobs = before_the_snapshot(fleet)
    upload = fleet.api("upload", offset=0, inputs=["x", "y", "block", "z"])["upload"]
    # Deleting the results of a later job would bring a snapshot forward.
    spare = ended(fleet, program="p")
    streams.force_snapshot(fleet, "a")
    daemon.stop()
    asyncio.run(end_a_restore(fleet))
    daemon.start()
    fleet.wait_up("a", "gone")
    jobs |= after_the_snapshot(fleet, jobs["service"], spare) | people(fleet)

    jobs["open"] = fleet.submit(program="p", upload=upload)
    wait_until(lambda: fleet.status(jobs["open"])["succeeded"] == 2, "the open job to block")
    records = {
        name: fleet.records(jobs[name]) for name in ("finished", "retry", "gang", "timed_out", "appended")
    }
    member = streams.next_message(fleet, "meshd.heartbeat.a", Heartbeat).member
    daemon.kill()
    with fleet.connect() as connection:
        jobs["unread"] = connection.request("meshd.submit", {"program": "p"})["seq"]
    return {
        "jobs": jobs,
        "records": records,
        "member": member.model_dump(),
        "state_dir": {path.name: path.read_text() for path in daemon.state_dir.iterdir() if path.is_file()},
        "streams": streams.dump(fleet),
    }


if __name__ == "__main__":
    target = Path(__file__).with_name("stores") / f"v{STORE_VERSION}.json"
    if target.exists():
        sys.exit(f"{target} exists, and later versions have to open it as it is")
    with (
        TemporaryDirectory() as folder,
        Fleet(Path(folder), timings={"lost_after": 30, "lease": 40, "client_silence": 1}) as fleet,
    ):
        target.write_text(json.dumps(written_store(fleet), indent=1) + "\n")
