"""`Client` and `AsyncClient`, and the uploads under them."""

import asyncio
import json
import sys
from itertools import islice

import pytest

from meshd import AsyncClient, Client, ItemFailedError
from tests.fleet.harness import PATIENCE
from tests.fleet.programs import WORKLOADS
from tests.fleet.workloads import calls


@pytest.fixture
def client(team):
    with Client(team.url) as connected:
        yield connected


def test_map_returns_a_million_values_in_order(client):
    in_order = list(client.map(calls.square, range(10**6))) == [n * n for n in range(10**6)]
    assert in_order


def test_a_value_is_the_same_however_many_come_with_it(client):
    plain, awkward = [[1, 2.5], {(1, 2): None}, "\udcff", b"a", b"b", 2], [[3], 2**70]
    kinds = [0] * 30_000 + [1] + [0] * 10_000 + [2]
    values = client.map(calls.assorted, kinds, attempts=1, pickled=False)
    in_order = list(islice(values, len(kinds) - 1)) == [(plain, awkward)[kind] for kind in kinds[:-1]]
    assert in_order
    with pytest.raises(ItemFailedError, match="it holds a module"):
        next(values)


@pytest.mark.parametrize("inputs", [[], range(5, 20, 5), range(3, -3, -1), [2.5, -1]], ids=str)
def test_map_takes_a_function_by_name_and_any_iterable(client, inputs):
    assert list(client.map("calls:square", inputs, cwd=WORKLOADS)) == [n * n for n in inputs]


def test_map_is_lazy_and_leaving_it_cancels_the_rest(team, client):
    values = client.map(calls.square, range(10**9))
    assert list(islice(values, 3)) == [0, 1, 4]
    values.close()
    assert team.wait(team.only_job())["state"] == "cancelled"


def test_map_raises_at_the_item_that_failed(client):
    values = client.map(calls.refuse_three, range(6))
    assert list(islice(values, 3)) == [0, 1, 2]
    with pytest.raises(ItemFailedError, match="three is not welcome") as raised:
        next(values)
    assert "in refuse_three" in str(raised.value.__cause__)


def test_a_pipeline_with_a_bad_sample_is_debugged_and_retried(team):
    async def main():
        async with AsyncClient(team.url) as fleet:
            check = ["sh", "-c", '[ {} = good ] || [ "$LAX" ] || { echo {} sample >&2; exit 1; }']
            first = await fleet.submit(command=check, inputs=["good", "bad"], attempts=1)
            second = await fleet.submit(command=["echo", "merged"], after=[first.id])
            assert (await second.wait(PATIENCE)).state == "cancelled"
            assert b"".join([entry.stderr async for entry in first.logs(1)]) == b"bad sample\n"
            assert [run.exit_code for run in (await first.item(1)).runs] == [1]

            mended = await first.retry(env={"LAX": "1"})
            assert [record["stdout"] async for record in (await second.retry()).results()] == ["merged\n"]
            assert [record["ok"] async for record in mended.results()] == [True, True]
            assert await mended.retry() is mended

    asyncio.run(main())


def test_inputs_too_many_for_one_message_are_uploaded_and_keep_their_order(client):
    inputs = [f"{n:0100}" for n in range(50_000)]
    intact = list(client.map(calls.same, iter(inputs))) == inputs
    assert intact


def test_values_larger_than_a_message_come_back_whole(client):
    sizes = [1, 5_000_000, 0, 999_000, 2]
    assert [len(value) for value in client.map(calls.zeros, sizes)] == sizes


def test_any_client_can_upload_inputs_in_parts(team):
    upload = team.api("upload", inputs=[1, 2])["upload"]
    for _ in ("sent", "sent again"):
        team.api("upload", upload=upload, offset=2, inputs=[3])
    assert "offset" in team.ask("upload", {"upload": upload, "inputs": [7, 8]})["error"]["message"]
    assert [each["value"] for each in team.run(program="square", upload=upload)] == [1, 4, 9]


def test_a_job_outlives_its_client_and_another_can_read_it(team, client, gate):
    with Client(team.url) as first:
        job_id = first.submit(**gate.job, count=2).id
    job = client.job(job_id)
    with pytest.raises(TimeoutError):
        job.wait(timeout=0.05)
    gate.open()
    assert job.wait().state == "done"
    assert [record["stdout"] for record in job.results()] == ["0\n", "1\n"]


def test_the_async_client_runs_several_jobs_at_once(team, gate):
    async def work():
        async with AsyncClient(team.url) as fleet:

            async def squares(count):
                return [value async for value in fleet.map(calls.square, range(count))]

            held = await fleet.submit(**gate.job, members=["strict"])
            assert await asyncio.gather(squares(3), squares(4)) == [[0, 1, 4], [0, 1, 4, 9]]
            await held.cancel()
            assert (await held.wait()).state == "cancelled"

    asyncio.run(work())


def test_a_local_client_needs_no_fleet_and_leaves_no_process(sandbox):
    (sandbox.folder / "work.py").write_text("def cube(n): return n ** 3\n")
    script = (
        "from meshd import Client\n"
        "with Client.local() as fleet:\n"
        "    assert list(fleet.map('work:cube', range(4))) == [0, 1, 8, 27]\n"
    )
    assert sandbox.spawn(sys.executable, "-c", script).wait(PATIENCE) == 0
    assert sandbox.processes() == []


def test_a_long_output_is_the_same_in_pieces_as_whole(team, client):
    job = client.submit(command=["seq", "400000"])
    whole = "".join(f"{number}\n" for number in range(1, 400_001))
    (record,) = (record for page in job.pages() for record in page.records())
    assert len(record["stdout"]) < len(whole)

    async def asynchronously():
        async with AsyncClient(team.url) as fleet:
            return [each["stdout"] async for each in fleet.job(job.id).results()]

    outputs = [
        b"".join(job.output(record, "stdout")).decode(),
        json.loads("".join(job.record_json(0)))["stdout"],
        *(each["stdout"] for each in job.results()),
        *asyncio.run(asynchronously()),
    ]
    assert [output == whole for output in outputs] == [True] * 4
    assert list(job.output(record, "stderr")) == []
