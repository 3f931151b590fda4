"""The client on a real bus, against a leader that follows a script and so fails at exact moments."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from meshd import AsyncClient, ItemFailedError, JobFailedError, MeshdError
from meshd.bus.link import Link
from meshd.client.connection import Patience
from meshd.config.bus import BusSettings
from meshd_protocol import codec
from meshd_protocol.answers import BatchPage, JobStatus, PagePart
from meshd_protocol.ranges import Ranges
from meshd_protocol.results import Body, ResultBatch, StoredObject
from tests.fleet.harness import PATIENCE, Fleet

SILENCE = None
ACCEPTED = {"job": 7, "state": "running", "reason": None}


def refusal(code):
    return {"error": {"code": code, "message": code}}


def status(state="running", submitted_at=1.0, reason=None):
    counts = {"total": 6, "succeeded": 6, "failed": 0, "running": 0, "queued": 0, "by_member": {}}
    return JobStatus(id=7, state=state, submitted_at=submitted_at, reason=reason, **counts).model_dump()


def part(items, counted=None, failed=(), **fields):
    """A batch in which each item's value is ten times its position."""
    details = {items.index(position): {"error": "no"} for position in failed}
    body = Body(values=[10 * position for position in items], details=details).packed()
    header = {"job": 7, "token": "t", "lease": "l", "member": "m", "attempt": 1, "seconds": 0, "body": body}
    batch = ResultBatch(items=Ranges.of(items), failed=Ranges.of(failed), **header | fields)
    return PagePart(batch=batch, items=Ranges.of(counted or items))


def page(*parts, state="running", token="t"):
    final = state != "running"
    return BatchPage(
        parts=list(parts), token=token, cursor="c", final=final, status=status(state)
    ).model_dump()


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("bus")) as fleet:
        yield fleet.url


@asynccontextmanager
async def leader(url, script):
    """Gives each verb's answers in turn, and lists the requests. The last answer is repeated."""
    link, heard = Link(BusSettings(servers=[url])), []

    def answer(message):
        heard.append(message)
        answers = script[message.subject.rpartition(".")[2]]
        reply = answers.pop(0) if len(answers) > 1 else answers[0]
        if reply is not SILENCE:
            link.publish(message.reply, codec.pack(reply))

    await link.open()
    link.subscribe("meshd.api.*", answer)
    try:
        yield heard
    finally:
        await link.close()


def play(url, use, notify=print, **script):
    async def main():
        patience = Patience(PATIENCE, PATIENCE, PATIENCE)
        async with leader(url, script) as heard, AsyncClient(url, patience=patience, notify=notify) as client:
            return await use(client), heard

    return asyncio.run(main())


async def mapped(client):
    values = []
    try:
        async for value in client.map("m:f", range(6)):
            values.append(value)
    except MeshdError as error:
        return values, error
    return values, None


def verbs(heard):
    return [message.subject.rpartition(".")[2] for message in heard]


def test_every_try_of_a_submission_carries_one_message_id(url):
    job, heard = play(
        url, lambda client: client.submit(program="p"), submit=[SILENCE, refusal("unavailable"), ACCEPTED]
    )
    assert job.id == 7
    assert len(heard) >= 3
    assert len({message.headers["Nats-Msg-Id"] for message in heard}) == 1


def test_a_forget_whose_answer_was_lost_is_no_error(url):
    _, heard = play(
        url,
        lambda client: client.job(7).forget(),
        status=[status("done")],
        forget=[SILENCE, refusal("unknown_job")],
    )
    assert verbs(heard).count("forget") >= 2


def test_forgetting_a_job_that_was_never_there_is_an_error(url):
    with pytest.raises(MeshdError, match="unknown_job"):
        play(url, lambda client: client.job(7).forget(), status=[refusal("unknown_job")])


def test_interleaved_duplicated_and_spilled_batches_give_each_value_once_in_order(url):
    body = part([2, 3, 4]).batch.body
    spilled = part([2, 3, 4], [3, 4], body=b"", spilled=StoredObject(name="o", chunks=1, size=len(body)))
    results = [page(part([0, 2, 5]), part([1]), spilled, state="done")]
    outcome, heard = play(url, mapped, submit=[ACCEPTED], results=results, download=[{"data": body}])
    assert outcome == ([0, 10, 20, 30, 40, 50], None)
    assert "cancel" not in verbs(heard)


def test_a_failed_item_raises_in_its_place_and_cancels_the_rest(url):
    script = {
        "results": [page(part([0, 1, 2, 3], failed=[2]))],
        "status": [status()],
        "cancel": [status("cancelled")],
    }
    (values, error), heard = play(url, mapped, submit=[ACCEPTED], **script)
    assert values == [0, 10]
    assert isinstance(error, ItemFailedError)
    assert (error.record["index"], error.record["error"]) == (2, "no")
    assert "cancel" in verbs(heard)


@pytest.mark.parametrize("items", [[0, 1], [0, 1, 4, 5]])
def test_map_never_passes_over_an_item_that_did_not_run(url, items):
    (values, error), _ = play(url, mapped, submit=[ACCEPTED], results=[page(part(items), state="cancelled")])
    assert values == [0, 10]
    assert isinstance(error, JobFailedError)


def test_a_job_that_took_over_the_id_is_neither_read_nor_cancelled(url):
    script = {"submit": [ACCEPTED], "results": [page(part([0]))]}

    async def use(client):
        values = client.map("m:f", range(6))
        assert await anext(values) == 0
        script["results"][0] = page(part([1]), token="other")
        with pytest.raises(MeshdError) as caught:
            await anext(values)
        return caught.value.code

    code, heard = play(url, use, **script)
    assert code == "results_lost"
    assert "cancel" not in verbs(heard)


def test_wait_does_not_report_the_ending_of_a_job_that_took_over_the_id(url):
    with pytest.raises(MeshdError, match="reused its id"):
        play(
            url,
            lambda client: client.job(7).wait(),
            wait=[status(), status("done", submitted_at=2.0)],
        )


def test_why_a_job_waits_is_told_once(url):
    async def use(client):
        await (await client.submit(program="p")).wait()

    told, waiting = [], status("waiting", reason="no GPU")
    accepted = ACCEPTED | {"state": "waiting", "reason": "no GPU"}
    play(url, use, told.append, submit=[accepted], status=[waiting], wait=[waiting, waiting, status("done")])
    assert [line for line in told if "no GPU" in line] == ["job 7 is waiting: no GPU"]


def test_a_drain_is_not_over_while_the_members_slots_are_unknown(url):
    def row(slots):
        return {"name": "m", "cordoned": True, "slots": slots}

    lists = [{"members": [row(slots)], "more": False} for slots in (None, 1, 0)]
    _, heard = play(url, lambda client: client.drain("m", 5), drain=[row(2)], members=lists)
    asked = verbs(heard)
    assert asked.count("members") >= 3
    assert "drain" not in asked[asked.index("members") :]


def test_a_bus_with_no_leader_is_told_from_a_bus_out_of_reach(url):
    async def main():
        async with AsyncClient(url, fleet="empty", patience=Patience(first_contact=0.1)) as client:
            await client.jobs()

    with pytest.raises(MeshdError, match="no daemon leads the fleet 'empty'"):
        asyncio.run(main())
