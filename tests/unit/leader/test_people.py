"""Limits, fair share over hours, and what the log says of who did what."""

import pytest

from meshd.base.effects import Log, Publish
from meshd.leader import events
from meshd_protocol import api, codec
from meshd_protocol.errors import MeshdError
from meshd_protocol.limits import GIB, KIB
from meshd_protocol.messages import FolderAnswer, FolderQuestion, Logins, LoginsHeld
from tests.unit.leader.rig import Rig

CARDS = [{"backend": "cuda", "index": index, "memory": 8 * GIB} for index in range(4)]


def lab(cpus, **limits):
    """Has the people ann and bob. The limits are ann's."""
    rig = Rig(cpus)
    rig.send(None, LoginsHeld(server="bus", digest=Logins().digest))
    for name in ("ann", "bob"):
        rig.request("user_add", user=name)
    rig.ask("user_set", user="ann", **limits)
    return rig


def logged(rig, event):
    return [each.fields for each in rig.outputs if isinstance(each, Log) and each.event == event]


def jobs_on(rig, member="a"):
    return sorted(job for job, *_ in rig.running(member))


def test_a_person_holds_no_more_cpus_than_their_limit_over_all_jobs_and_others_get_the_rest():
    rig = lab({"a": 4}, max_cpus=2)
    first, second = rig.submit(count=1, by="ann"), rig.submit(count=9, by="ann")
    rig.advance(10)
    other = rig.submit(count=9, by="bob")
    assert jobs_on(rig) == [first, second, other, other]
    assert (
        rig.ask("explain", job=second)["reason"]
        == "ann may hold 2 CPUs at a time (max_cpus), and holds 2 CPUs"
    )

    rig.ask("cancel", job=other)
    rig.obey_stops()
    rig.elect()
    rig.advance(3)
    assert jobs_on(rig) == [first, second]
    rig.ask("user_set", user="ann", max_cpus=None)
    assert jobs_on(rig) == [first, second, second, second]


def test_a_limit_that_is_set_while_jobs_wait_stops_only_its_person():
    rig = lab({"a": 1})
    ann, bob = rig.submit(count=9, by="ann"), rig.submit(count=9, by="bob")
    # Without limits they share a class, so that the leader's work does not grow with its people.
    assert len(rig.leader.state.eligibility.classes) == 1
    rig.ask("user_set", user="ann", max_cpus=1)
    rig.join("b", cpus=4)
    rig.advance(3)
    assert jobs_on(rig) + jobs_on(rig, "b") == [ann] + [bob] * 4


def test_a_device_limit_counts_fractions_and_leaves_cpu_work_alone():
    rig = lab({"a": 8}, max_gpus=1.5)
    rig.probe("a", CARDS)
    shared, plain = rig.submit(count=9, needs={"gpus": 0.5}, by="ann"), rig.submit(count=2, by="ann")
    assert jobs_on(rig) == [shared] * 3 + [plain] * 2
    assert rig.ask("whoami", by="ann")["gpus"] == 1.5


@pytest.mark.parametrize("fields", [{"needs": {"cpus": 3}}, {"gang": 3}, {"needs": {"gpus": 2}}], ids=str)
def test_an_item_that_could_never_be_within_the_limit_is_refused(fields):
    rig = lab({"a": 8, "b": 8, "c": 8}, max_cpus=2, max_gpus=1)
    status = rig.status(rig.submit(by="ann", **fields))
    assert (status.state, status.user, "ann may hold" in status.reason) == ("rejected", "ann", True)


def test_stored_bytes_count_until_the_last_job_that_needs_them_is_forgotten():
    rig = lab({"a": 1}, max_bytes=100 * KIB)
    job = rig.submit(count=3, by="ann")
    for _ in range(2):
        rig.finish("a", body=bytes(60 * KIB))
    rig.obey_stops()
    assert (rig.status(job).state, rig.status(job).succeeded) == ("failed", 2)
    assert "max_bytes" in rig.status(job).reason
    assert rig.status(rig.submit(by="ann")).state == "rejected"

    rig.ask("user_set", user="ann", max_bytes="1MiB")
    stored, retry = rig.ask("whoami", by="ann")["stored_bytes"], rig.ask("retry", job=job, by="ann")["job"]
    rig.ask("forget", job=job, by="ann")
    rig.snapshot()
    rig.elect()
    assert rig.ask("whoami", by="ann")["stored_bytes"] == stored > 120 * KIB
    rig.advance(3)
    rig.finish("a")
    rig.ask("forget", job=retry, by="ann")
    assert rig.ask("whoami", by="ann")["stored_bytes"] == 0


def test_by_default_one_person_cannot_fill_the_store_even_with_uploads_that_no_job_names():
    rig = lab({"a": 1})
    rig.send(None, events.StoreSized(400 * KIB))

    def upload(token, by):
        return rig.replies[rig.ask_for(events.BeginUpload(token, 60 * KIB), by=by)]

    assert [upload("one", "ann"), upload("one", "ann"), upload("two", "bob"), upload("big", None)] == [{}] * 4
    assert upload("three", "ann").code == "limit"


def test_one_person_cannot_take_all_the_open_jobs():
    rig = Rig({}, open_jobs=4)
    states = [rig.status(rig.submit(by=by)).state for by in ("submitter",) * 3 + (None,)]
    assert states == ["waiting", "waiting", "rejected", "waiting"]


def test_use_of_an_hour_ago_counts_under_the_next_leader():
    rig = lab({"a": 1})
    rig.submit(by="ann")
    rig.advance(120)
    rig.finish("a")
    rig.advance(3600)
    rig.elect()
    rig.advance(3)
    rig.submit()
    _, later = rig.submit(by="ann"), rig.submit(by="bob")
    rig.finish("a")
    assert jobs_on(rig) == [later]


def test_explain_names_who_holds_what_a_job_waits_for():
    rig = lab({"a": 6})
    rig.probe("a", CARDS[:2])
    rig.submit(count=3, by="bob")
    rig.submit(count=2, needs={"gpus": 1}, by="ann")
    reason = rig.ask("explain", job=rig.submit(needs={"gpus": 1}, by="bob"))["reason"]
    assert reason.endswith("; ann holds 2 CPUs and 2 devices (job 2); bob holds 3 CPUs (job 1)")


def test_the_log_tells_who_did_what():
    rig = lab({"a": 1}, admin=True)
    job = rig.submit(by="bob")
    rig.finish("a", ok=False)
    rig.ask("drain", member="a", timeout=0, by="ann")
    rig.obey_stops(started=1)
    rig.ask("cancel", job=job, by="ann")
    events = ("job admitted", "an attempt failed", "member cordoned", "items evicted", "job cancelled")
    assert [[each["user"] for each in logged(rig, event)] for event in events] == [
        [name] for name in ("bob", "bob", "ann", "bob", "ann")
    ]
    assert rig.status(job).reason == "ann cancelled it"


def test_a_member_cannot_let_a_removed_person_back_in_and_an_administrator_can():
    rig = lab({"a": 1})
    before = rig.leader.state.people.find("bob").password
    rig.request("user_remove", user="bob")
    rig.snapshot()
    rig.elect()
    rig.send(None, LoginsHeld(server="bus", digest="earlier"))
    with pytest.raises(MeshdError, match="bob was removed"):
        rig.ask("login", user="bob")
    ticket = rig.request("user_add", user="bob")
    (*_, logins) = (each.message for each in rig.outputs if isinstance(getattr(each, "message", 0), Logins))
    assert ticket not in rig.replies
    rig.send(None, LoginsHeld(server="bus", digest=logins.digest))
    assert rig.replies[ticket]["password"] == logins.passwords["bob"] != before


def test_a_bus_that_takes_no_logins_gets_no_people():
    rig = Rig({"a": 1})
    rig.advance(6)
    with pytest.raises(MeshdError, match="meshd does not run it"):
        rig.ask("user_add", user="ann")
    assert rig.ask("users") == {"users": []}


@pytest.mark.parametrize("name", ["*", ">", "a b", "", ".a", "a/b", 'a"', "a\n", "member", "x" * 65])
def test_a_name_that_could_mean_something_else_is_refused(name):
    with pytest.raises(ValueError, match="user"):
        api.AddUserRequest(user=name)


def test_a_forged_retry_of_anothers_job_is_rejected():
    rig = lab({"a": 1})
    job = rig.submit(by="ann", attempts=1)
    rig.finish("a", ok=False)
    status = rig.status(rig.submit(retry_of=f"{job}.t{job}", attempts=1, by="bob"))
    assert (status.state, "someone else's" in status.reason) == ("rejected", True)


def test_a_repeated_message_id_is_one_job_for_two_minutes():
    rig = lab({"a": 1})
    for seq, time in enumerate((0, 100, 200, 210), 1):
        data = codec.pack({"program": "p"})
        rig.send(None, events.SubmissionRead(seq, data, time, f"t{seq}", None, "id", True, "ann"))
    assert [rig.status(job).id for job in range(1, 5)] == [1, 1, 3, 3]


def answer_folder_questions(rig, closed):
    for _ in range(3):
        rig.advance(0.2)
        asked = [
            each
            for each in rig.outputs
            if isinstance(each, Publish) and isinstance(each.message, FolderQuestion)
        ]
        rig.outputs.clear()
        for each in asked:
            member = rig.members[each.subject.rpartition(".")[2]].me
            why = "/home/ann: Permission denied" if member.name in closed else None
            rig.send(None, FolderAnswer(member=member, question=each.message, why_not=why))


@pytest.mark.parametrize(
    ("closed", "optional", "state"),
    [("ab", False, "failed"), ("a", False, "waiting"), ("ab", True, "waiting")],
)
def test_on_a_full_fleet_a_job_fails_at_once_only_if_it_needs_a_folder_that_nobody_can_enter(
    closed, optional, state
):
    rig = Rig({})
    for name in "ab":
        rig.join(name, allow_adhoc=True)
    rig.submit(count=2)
    job = rig.submit(command=["true"], cwd="/home/ann", cwd_optional=optional)
    answer_folder_questions(rig, closed)
    assert rig.status(job).state == state
    if state == "waiting":
        rig.finish("b")
        assert [(each.lease.job, each.without_cwd) for each in rig.grants("b")] == [(job, optional)]
