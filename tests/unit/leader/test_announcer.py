"""What goes out on a job's events subject."""

from meshd.leader.events import Announce
from meshd_protocol.answers import JobEvent
from tests.unit.leader.rig import Rig


def heard(rig):
    sent = [each.event for each in rig.outputs if isinstance(each, Announce)]
    assert [JobEvent(**each).model_dump() for each in sent] == sent
    return [(each["event"], each["state"], each["succeeded"]) for each in sent]


def test_every_state_is_announced_once_and_progress_only_now_and_then():
    rig = Rig({})
    rig.submit(count=11)
    rig.join("a")
    for _ in range(10):
        rig.finish("a")
    rig.advance(3)
    rig.finish("a")
    rig.advance(3)
    assert heard(rig) == [
        ("state", "waiting", 0),
        ("state", "running", 0),
        ("progress", "running", 10),
        ("state", "done", 11),
    ]


def test_a_new_leader_repeats_no_state_and_announces_the_next():
    rig = Rig({"a": 1})
    job = rig.submit()
    rig.elect()
    rig.advance(3)
    rig.ask("cancel", job=job)
    rig.obey_stops()
    assert [state for event, state, _ in heard(rig) if event == "state"] == [
        "running",
        "cancelling",
        "cancelled",
    ]


def test_the_fleets_recent_events_are_bounded_and_say_their_age():
    rig = Rig({})
    jobs = [rig.submit() for _ in range(120)]
    rig.advance(2)
    heard = rig.ask("events")["events"]
    assert [(each["event"], each["fields"]["job"], each["age"]) for each in heard] == [
        ("job admitted", job, 2) for job in jobs[-100:]
    ]
