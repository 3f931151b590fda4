"""When an upload may be deleted, and the races around that."""

import pytest

from meshd.leader import events
from meshd.leader.handlers.objects import SWEEP_SECONDS
from meshd.leader.log.writer import Inspect
from tests.unit.leader.rig import Rig

A, B = "a" * 64, "b" * 64


def upload(rig, sha256, message_id=None):
    assert rig.ask_for(events.BeginUpload(sha256, 1)) in rig.replies
    rig.store.objects[sha256] = 1
    rig.send(None, events.UploadEnded(sha256, whole=True, message_id=message_id))


def submit(rig, sha256):
    return rig.submit(count=0, send=[{"path": "data", "sha256": sha256}])


@pytest.fixture
def rig():
    """Job 1 has ended, and is the only one that names A."""
    rig = Rig({})
    upload(rig, A)
    assert rig.status(submit(rig, A)).state == "done"
    return rig


def test_a_file_goes_with_the_last_job_that_names_it(rig):
    second = submit(rig, A)
    rig.ask("forget", job=1)
    assert A in rig.store.objects
    rig.ask("forget", job=second)
    assert A not in rig.store.objects


def test_an_upload_goes_at_the_second_sweep_unless_a_job_has_named_it(rig):
    upload(rig, B)
    rig.advance(20)
    assert rig.store.objects.keys() == {A, B}
    rig.now += SWEEP_SECONDS
    rig.advance(1)
    assert rig.store.objects.keys() == {A}


def test_a_file_that_a_client_was_told_is_there_waits_for_its_job(rig):
    upload(rig, A)
    rig.ask("forget", job=1)
    assert rig.status(submit(rig, A)).state == "done"


def test_a_repeated_upload_request_promises_one_job(rig):
    for _ in range(2):
        upload(rig, A, message_id="the same")
    for job in (1, submit(rig, A)):
        rig.ask("forget", job=job)
    assert A not in rig.store.objects


def test_a_file_stays_while_a_job_that_names_it_is_being_admitted(rig):
    rig.slow = events.FindUploads
    job = submit(rig, A)
    rig.ask("forget", job=1)
    rig.catch_up()
    assert (rig.status(job).state, A in rig.store.objects) == ("done", True)


def test_a_job_that_comes_while_its_file_is_being_deleted_is_rejected(rig):
    rig.slow = events.Purge
    rig.ask("forget", job=1)
    job = submit(rig, A)
    rig.catch_up()
    assert "was not uploaded, or it has expired" in rig.status(job).reason


def test_an_upload_waits_for_a_deletion_of_the_same_file(rig):
    rig.slow = events.Purge
    rig.ask("forget", job=1)
    ticket = rig.ask_for(events.BeginUpload(A, 1))
    assert ticket not in rig.replies
    rig.catch_up()
    assert ticket in rig.replies


def test_a_leader_that_was_paused_proves_again_that_it_leads_before_it_deletes(rig):
    rig.slow = events.CatchUpSubmissions
    rig.ask("forget", job=1)
    rig.catch_up(then_slow=Inspect)
    rig.now += 5
    rig.catch_up()
    assert A in rig.store.objects
    rig.advance(1)
    assert A not in rig.store.objects
