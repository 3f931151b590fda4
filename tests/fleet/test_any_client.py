"""What a client with nothing but a socket can do and see."""

from collections import Counter

import msgpack

from tests.fleet.programs import PROGRAMS


def test_a_published_job_runs_on_every_member_and_most_on_the_fastest(team):
    with team.connect() as bus:
        job = bus.request("meshd.submit", {"program": "paced", "count": 300})["seq"]
        records, page = [], {"cursor": None, "final": False}
        while not page["final"]:
            page = bus.request("meshd.api.results", {"job": job, "cursor": page["cursor"], "wait": 5})
            records += page["records"]

    assert sorted((each["index"], each["value"]) for each in records) == [(n, n) for n in range(300)]
    shares = Counter(each["member"] for each in records)
    assert shares.keys() == {"fast", "slow", "strict"}
    assert shares["fast"] > max(shares["slow"], shares["strict"])
    assert team.status(job)["by_member"] == shares


def test_a_job_can_be_asked_about_as_soon_as_the_bus_has_acknowledged_it(team):
    with team.connect() as bus:
        for _ in range(20):
            job = bus.request("meshd.submit", {"program": "square"})["seq"]
            assert bus.request("meshd.api.status", {"job": job}).get("id") == job


def test_a_msgpack_request_gets_a_msgpack_reply(team):
    with team.connect() as bus:
        bus.subscribe("_INBOX.packed")
        bus.publish("meshd.api.submit", msgpack.packb({"program": "square", "inputs": [9]}), "_INBOX.packed")
        job = msgpack.unpackb(bus.receive()[1])["job"]
    assert team.records(job)[0]["value"] == 81


def test_picks_give_a_line_for_each_member_with_the_eligible_first(team):
    with team.connect() as bus:
        bus.subscribe("meshd.picks.*")
        job = team.submit(command=["true"], members=["slow", "strict"])
        while (message := bus.receive())[0] != f"meshd.picks.{job}":
            pass
    first, *rest = (pick["line"] for pick in msgpack.unpackb(message[1])["picks"])
    assert first.startswith("pick system slow eligible ")
    assert sorted(rest) == [
        "pick system fast rejected: not in the job's members",
        "pick system strict rejected: true does not run there: it does not allow ad-hoc work (allow_adhoc)",
    ]


def test_a_member_reports_on_its_own_subjects_and_takes_leases_there(fleet):
    token = "ws%2E1%20%C3%A9"
    wanted = {f"meshd.{topic}.{token}" for topic in ("heartbeat", "busy", "inventory", "perf", "lease")}
    seen = {}
    with fleet.connect() as bus:
        bus.subscribe(f"meshd.*.{token}")
        fleet.add("odd", name="ws.1 é", cpus=3, programs=PROGRAMS)
        assert {each["member"] for each in fleet.run(program="square", count=50)} == {"ws.1 é"}
        for _ in range(200):
            subject, data = bus.receive()
            seen[subject] = msgpack.unpackb(data)
            if wanted <= seen.keys() and seen[f"meshd.perf.{token}"]["item_seconds"]:
                break
    assert seen[f"meshd.heartbeat.{token}"]["load"]["memory_available"] > 0
    assert seen[f"meshd.busy.{token}"]["member"]["name"] == "ws.1 é"
    assert seen[f"meshd.inventory.{token}"]["offer"]["cpus"] == 3
    assert set(seen[f"meshd.inventory.{token}"]["offer"]["programs"]) == PROGRAMS.keys()
    assert seen[f"meshd.perf.{token}"]["item_seconds"]["square"] > 0


def test_a_job_published_while_no_daemon_is_up_runs_when_one_starts(fleet):
    (daemon,) = fleet.start("only", programs=PROGRAMS)
    assert daemon.stop() == 0
    with fleet.connect() as bus:
        job = bus.request("meshd.submit", {"program": "square", "array": "1-3"})["seq"]
    daemon.start()
    fleet.wait_up("only")
    assert [each["value"] for each in fleet.records(job)] == [1, 4, 9]


def test_killing_the_leader_mid_job_leaves_one_record_for_each_item(fleet, gate):
    fleet.start("a", "b", "c", programs=PROGRAMS)
    job = fleet.submit(**gate.job, count=60)
    gate.wait_for(3)
    first = fleet.leader()
    first.kill()
    gate.open()

    records = fleet.records(job)
    assert [(each["index"], each["stdout"]) for each in records] == [(n, f"{n}\n") for n in range(60)]
    assert fleet.status(job)["state"] == "done"
    assert fleet.leader() is not first
