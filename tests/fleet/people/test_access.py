"""Every verb and subject, as a job's owner, another person, an administrator and someone who was removed."""

import asyncio
import base64
import json
import sys
import time
from types import SimpleNamespace

import pytest

from meshd.bus.link import BusError, Link
from meshd_protocol import api
from meshd_protocol.schema import schema
from tests.fleet.harness import PATIENCE, wait_until
from tests.fleet.models.calling import TINY, request
from tests.fleet.secured.secured import overhear

SECRET = "hush-4711"
EVERYONE, OWNERS, ADMINS, NOBODY = {"owner", "other", "admin"}, {"owner", "admin"}, {"admin"}, set()
JOB = {"command": ["true"]}
# For each verb: who may use it, and a request. The names in capitals stand for the owner's jobs.
RULES = {
    "submit": (EVERYONE, JOB),
    "upload": (EVERYONE, {"inputs": [1]}),
    "status": (EVERYONE, {"job": "FAILED"}),
    "status of an item": (OWNERS, {"job": "FAILED", "index": 0}),
    "wait": (EVERYONE, {"job": "FAILED"}),
    "jobs": (EVERYONE, {}),
    "events": (EVERYONE, {}),
    "members": (EVERYONE, {}),
    "store": (EVERYONE, {}),
    "size": (EVERYONE, {"model": {"engine": "vllm", "path": "/absent"}, "members": []}),
    "whoami": (EVERYONE, {}),
    "users": (EVERYONE, {}),
    "results": (OWNERS, {"job": "FAILED"}),
    "record": (OWNERS, {"job": "FAILED", "index": 0}),
    "logs": (OWNERS, {"job": "FAILED"}),
    "download": (OWNERS, {"job": "FAILED", "object": "OBJECT", "chunk": 0}),
    "checkpoints": (OWNERS, {"job": "FAILED"}),
    "code": (OWNERS, {"job": "FAILED"}),
    "explain": (OWNERS, {"job": "WAITING"}),
    "endpoints": (OWNERS, {"job": "WAITING"}),
    "endpoints of a shared service": (EVERYONE, {"job": "SHARED", "wake": True}),
    "logs of a shared service": (OWNERS, {"job": "SHARED"}),
    "services": (EVERYONE, {}),
    "attend": (OWNERS, {"jobs": ["WAITING"]}),
    "append": (OWNERS, {"job": "OPEN", "inputs": [1]}),
    "close": (OWNERS, {"job": "OPEN"}),
    "files": (OWNERS, {"job": "FAILED"}),
    "inputs": (OWNERS, {"job": "FAILED"}),
    "items": (OWNERS, {"job": "FAILED"}),
    "timeline": (OWNERS, {"job": "FAILED"}),
    "usage": (EVERYONE, {}),
    "find": (EVERYONE, {"name": SECRET[:-1], "user": "owner"}),
    "submit after each": (OWNERS, JOB | {"after_each": "FAILED"}),
    "submit to gather": (OWNERS, JOB | {"gather": "FAILED"}),
    "terminal": (OWNERS, {"job": "TERMINAL"}),
    "hold": (OWNERS, {"job": "NEW"}),
    "release": (OWNERS, {"job": "NEW"}),
    "update": (OWNERS, {"job": "WAITING", "max_parallel": 2}),
    "retry": (OWNERS, {"job": "FAILED"}),
    "cancel": (OWNERS, {"job": "NEW"}),
    "forget": (OWNERS, {"job": "NEW"}),
    "cordon": (ADMINS, {"member": "one"}),
    "drain": (ADMINS, {"member": "one"}),
    "uncordon": (ADMINS, {"member": "one"}),
    "user_add": (ADMINS, {"user": "guest"}),
    "user_set": (ADMINS, {"user": "guest", "max_cpus": 1}),
    "user_remove": (ADMINS, {"user": "guest"}),
    "invite": (ADMINS, {"id": "one", "password_hash": "$2b$04$" + "a" * 53}),
    "join": (NOBODY, {"member": "two"}),
    "member_revoke": (ADMINS, {"member": "absent"}),
    "member_forget": (ADMINS, {"member": "absent"}),
    "bus": (EVERYONE, {}),
    "backup": (NOBODY, {"backup": "one"}),
    "login": (NOBODY, {"user": "owner"}),
}
OTHER_REFUSALS = {"size": "invalid", "find": "unknown_job"}
# For each subject of the schema: whether a person's messages on it reach the fleet, and who hears it.
SUBJECTS = dict.fromkeys(
    (
        *("heartbeat.<member>", "busy.<member>", "inventory.<member>", "perf.<member>", "sized.<member>"),
        *("entered.<member>", "logins.held", "logins.all", "enter.<member>", "leader", "picks.<job>"),
        *("lease.<member>", "size.<member>", "tail.<member>", "terminal.<member>", "store.results.<token>"),
    ),
    (False, NOBODY),
) | {"submit": (True, NOBODY), "tunnel.<member>": (True, NOBODY), "events.<job>": (False, OWNERS)}


@pytest.fixture(scope="module")
def scene(any_lab):
    people = {
        name: any_lab.add(name, admin=name == "admin") for name in ("owner", "other", "admin", "removed")
    }
    any_lab.daemons.api("user_remove", user="removed")
    owner, private = people["owner"], {"name": SECRET, "env": {"TOKEN": SECRET}}
    sent = owner.api("upload", data=base64.b64encode(SECRET.encode()).decode())["sha256"]
    script = f"cat private > copy; echo {SECRET} $TOKEN >&2; exit 1"
    send = [{"path": "private", "sha256": sent}]
    failed = owner.run(command=["sh", "-c", script], send=send, attempts=1, **private)
    (record,) = owner.api("results", job=failed)["records"]
    waiting = owner.api("submit", command=["echo", SECRET], replicas=1, needs={"labels": {"k": SECRET}})[
        "job"
    ]
    named = {"FAILED": failed, "WAITING": waiting, "OBJECT": record["files"]["object"]}
    named["TERMINAL"] = owner.api("submit", terminal={}, members=["absent"], **JOB)["job"]
    absent = {"labels": {"k": SECRET}}
    named["SHARED"] = owner.api("submit", command=["echo", SECRET], replicas=1, shared=True, needs=absent)[
        "job"
    ]
    named["OPEN"] = owner.api("submit", open=True, **JOB)["job"]
    return SimpleNamespace(lab=any_lab, people=people, named=named, sent=sent, **people)


def filled(scene, body):
    named = scene.named | ({"NEW": scene.owner.run(**JOB)} if "NEW" in body.values() else {})
    text = json.dumps(body)
    for name, value in named.items():
        text = text.replace(f'"{name}"', json.dumps(value))
    return json.loads(text)


def test_every_verb_and_subject_has_a_rule():
    assert {name.split()[0] for name in RULES} == api.VERBS.keys()
    assert SUBJECTS.keys() == schema()["messages"].keys()


def test_each_verb_serves_only_those_whom_it_is_for(scene):
    served = {}
    for name, (_, body) in RULES.items():
        answers = {role: scene.people[role].ask(name.split()[0], **filled(scene, body)) for role in EVERYONE}
        codes = {role: each.get("error", {}).get("code") for role, each in answers.items()}
        other = "unknown_member" if name.startswith("member_") else OTHER_REFUSALS.get(name)
        assert set(codes.values()) <= {"forbidden", other}, answers
        assert SECRET not in json.dumps(answers["other"]), name
        served[name] = {role for role, code in codes.items() if code != "forbidden"}
    assert served == {name: allowed for name, (allowed, _) in RULES.items()}


def test_the_leader_refuses_a_removed_person_even_if_a_server_still_lets_them_in(scene):
    """The daemons' login can send what such a server would."""
    with pytest.raises(BusError, match="Authorization Violation"):
        scene.removed.ask("whoami")
    for name, (_, body) in RULES.items():
        answer = scene.lab.daemons.send(f"meshd.from.removed.api.{name.split()[0]}", filled(scene, body))
        assert answer["error"]["code"] == "forbidden", name
    job = scene.lab.daemons.send("meshd.from.removed.submit", JOB)["seq"]
    assert scene.admin.api("wait", job=job)["state"] == "rejected"


def test_others_see_that_a_job_exists_and_whose_it_is(scene):
    seen = scene.other.api("status", job=scene.named["FAILED"])
    assert (seen["user"], seen["failed"], seen["program"], seen["name"]) == ("owner", 1, None, None)
    assert scene.admin.api("status", job=seen["id"])["name"] == SECRET


def test_a_models_key_is_for_its_owner_and_for_everyone_only_if_it_is_shared(scene):
    jobs = [scene.owner.api("submit", model=TINY, shared=shared)["job"] for shared in (False, True)]

    def keys(role):
        return {
            each["job"]: each["key"] for each in scene.people[role].api("services")["services"] if each["key"]
        }

    assert (list(keys("owner")), len(set(keys("owner").values()))) == (jobs, 2)
    assert (keys("admin"), keys("other")) == (keys("owner"), {jobs[1]: keys("owner")[jobs[1]]})


def test_another_person_forwards_only_a_shared_service(scene):
    serving = ["sh", "-c", f"exec {sys.executable} -m http.server --bind 127.0.0.1 $MESHD_PORT"]
    job = scene.owner.api("submit", command=serving, replicas=1, shared=True, scratch=True)["job"]
    assert "belongs to owner" in scene.other.cli("forward", scene.named["WAITING"], code=2).stderr
    process = scene.lab.sandbox.start_cli("forward", job, env=scene.other.env)
    assert request(process.stdout.readline().decode().strip(), "/", None).status == 200
    scene.owner.api("cancel", job=job)
    assert process.wait(PATIENCE) == 1


def test_a_name_means_the_callers_own_job(scene):
    assert scene.owner.api("find", name=SECRET)["user"] == "owner"
    assert scene.other.ask("find", name=SECRET, user="owner")["error"]["code"] == "unknown_job"


def test_only_an_administrator_releases_what_one_has_held_or_raises_a_priority(scene):
    job = scene.owner.api("submit", members=["absent"], **JOB)["job"]
    assert scene.admin.api("hold", job=job)["reason"] == "admin has held it"
    scene.owner.api("hold", job=job)
    assert scene.owner.ask("release", job=job)["error"]["code"] == "forbidden"
    assert scene.owner.ask("update", job=job, priority=1)["error"]["code"] == "forbidden"
    assert scene.admin.api("update", job=job, priority=1)["priority"] == 1
    assert not scene.admin.api("release", job=job)["held"]


def test_each_subject_carries_only_what_it_should(scene):
    def concrete(subject):
        return "meshd." + subject.replace("<member>", "x").replace("<job>", "0").replace("<token>", "x")

    async def scenario():
        # One server for all, so that nothing waits on a route.
        first = {"servers": scene.owner.address.bus.servers[:1]}
        callers = {role: scene.people[role] for role in EVERYONE} | {None: scene.lab.daemons}
        links = {role: Link(each.address.bus.model_copy(update=first)) for role, each in callers.items()}
        for link in links.values():
            await link.open()
        heard = {role: await overhear(link, ">") for role, link in links.items()}

        async def ask(role, verb, body):
            return json.loads(
                await links[role].request(f"meshd.api.{verb}", json.dumps(body).encode(), timeout=PATIENCE)
            )

        job = (await ask("owner", "submit", {"command": ["echo", SECRET]}))["job"]
        await ask("owner", "wait", {"job": job})
        for role in EVERYONE:
            for subject in SUBJECTS:
                for prefix in ("meshd.", "meshd.from.admin.", "meshd.to.admin."):
                    links[role].publish(
                        concrete(subject).replace("meshd.", prefix), f"from {role}".encode(), "_INBOX.x"
                    )
            await ask(role, "jobs", {})
        await links[None].request("meshd.api.jobs", b"{}", timeout=PATIENCE)
        for link in links.values():
            await link.close()
        return {role: [queue.get_nowait() for _ in range(queue.qsize())] for role, queue in heard.items()}

    heard = asyncio.run(scenario())
    for role in EVERYONE:
        arrived = {each.subject for each in heard[None] if each.data == f"from {role}".encode()}
        assert arrived
        assert arrived <= {
            f"meshd.from.{role}.submit",
            f"meshd.from.{role}.api.submit",
            f"meshd.from.{role}.tunnel.x",
        }
    assert [name for name, (reaches, _) in SUBJECTS.items() if reaches] == ["submit", "tunnel.<member>"]
    for subject, (_, hearers) in SUBJECTS.items():
        kind = f"meshd.{subject.partition('<')[0]}"
        others = {
            role
            for role in EVERYONE
            for each in heard[role]
            if each.subject.startswith(kind) and each.data != f"from {role}".encode()
            if kind != "meshd.events." or json.loads(each.data)["user"] == "owner"
        }
        assert others == hearers, subject
    assert not any(SECRET.encode() in each.data for each in heard["other"])


def test_nobody_retries_or_names_what_is_anothers(scene):
    failed, other = scene.named["FAILED"], scene.other
    ran = other.cli("retry", failed, "--", "sh", "-c", "echo $TOKEN; cat private", code=2)
    assert "belongs to owner" in ran.stderr
    send = [{"path": "private", "sha256": scene.sent}]
    assert other.refusal("submit", command=["cat", "private"], send=send) == "unknown_upload"
    assert not other.api("upload", sha256=scene.sent)["stored"]
    scene.owner.api("upload", upload="list", offset=0, inputs=[SECRET])
    assert other.refusal("submit", command=["echo", "{}"], upload="list") == "invalid"
    own = scene.owner.run(command=["echo", "{}"], upload="list")
    assert scene.owner.api("results", job=own)["records"][0]["stdout"] == f"{SECRET}\n"


def test_an_administrators_retry_is_their_own_and_has_the_jobs_files(scene):
    job = scene.admin.api("retry", job=scene.named["FAILED"], options={"command": ["cat", "private"]})["job"]
    assert scene.admin.api("wait", job=job)["user"] == "admin"
    assert scene.admin.api("results", job=job)["records"][0]["stdout"] == SECRET


def test_an_administrator_unpickles_nothing_of_anothers_even_through_a_retry(scene):
    with scene.owner.client() as client:
        job = client.submit(function=lambda n: (1 // n,), inputs=[1, 0], attempts=1)
        assert next(job.results())["value"] == (1,)
        job.wait()
    with scene.admin.client() as client:
        for theirs in (client.job(job.id), client.job(job.id).retry()):
            assert next(theirs.results())["value"] == [1]


def test_the_verified_name_counts_and_keys_are_each_persons_own(scene):
    document = JOB | {"user": "admin", "person": "admin", "priority": 1000, "idempotency_key": "k"}
    jobs = [each.api("submit", **document)["job"] for each in (scene.owner, scene.other, scene.owner)]
    assert jobs[0] == jobs[2] != jobs[1]
    status = scene.other.api("status", job=jobs[1])
    assert (status["user"], status["priority"], "max_priority" in status["warning"]) == ("other", 0, True)
    repeat = {"Nats-Msg-Id": "same"}
    jobs = [
        each.send("meshd.api.submit", JOB, repeat)["job"] for each in (scene.owner, scene.other, scene.owner)
    ]
    assert jobs[0] == jobs[2] != jobs[1]
    stored = scene.other.send("meshd.submit", document | {"idempotency_key": "direct"})
    assert scene.other.api("wait", job=stored.get("seq") or stored["job"])["user"] == "other"


def test_removal_cuts_a_connection_within_five_seconds_and_harms_no_other(scene):
    leaver = scene.lab.add("leaver")
    job = leaver.api("submit", command=["sleep", "600"])["job"]

    async def scenario():
        links = [Link(each.address.bus) for each in (leaver, scene.other, scene.lab.daemons)]
        lost = [asyncio.Event() for _ in links]
        for link, event in zip(links, lost, strict=True):
            await link.open()
            link.watchers.append(lambda _, event=event: event.set())
        began = time.monotonic()
        await asyncio.to_thread(scene.admin.api, "user_remove", user="leaver")
        await asyncio.wait_for(lost[0].wait(), 5 - (time.monotonic() - began))
        assert (
            json.loads(await links[1].request("meshd.api.whoami", b"", timeout=PATIENCE))["user"] == "other"
        )
        assert [event.is_set() for event in lost] == [True, False, False]
        for link in links:
            await link.close()

    asyncio.run(scenario())
    wait_until(
        lambda: scene.admin.api("status", job=job)["state"] == "cancelled", "their job to be cancelled"
    )
    assert scene.lab.add("leaver").api("explain", job=job)["state"] == "cancelled"
    with pytest.raises(BusError, match="Authorization Violation"):
        leaver.ask("whoami")
