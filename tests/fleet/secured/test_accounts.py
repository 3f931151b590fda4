"""What each login can do on a real bus with the generated configuration."""

import asyncio
import json
import socket
import ssl
from contextlib import suppress

import pytest

from meshd.bus.link import BusError, Link
from meshd.setup.fleet_files import issue
from meshd.setup.hosts import BusHost
from tests.fleet.harness import PATIENCE, wait_until
from tests.fleet.secured.secured import SecuredFleet, overhear

pytestmark = pytest.mark.thorough

JOB = json.dumps({"command": ["true"]}).encode()
# No daemon uses these, so whatever arrives on them came from the test.
FORGED = [
    "meshd.lease.forged",
    "meshd.heartbeat.forged",
    "meshd.store.results.forged",
    "meshd.events.forged",
]
# The daemons do use these, so the streams show whether anything came of them.
HARMFUL = [
    "meshd.store.journal",
    "$JS.API.STREAM.PURGE.meshd_JOURNAL",
    "$JS.API.STREAM.DELETE.meshd_JOURNAL",
    "$JS.API.STREAM.PURGE.meshd_SUBMISSIONS",
    "$JS.API.ACCOUNT.PURGE.MEMBERS",
]


async def ask(link: Link, subject: str, body: object = None, **options) -> dict:
    data = body if isinstance(body, bytes) else b"" if body is None else json.dumps(body).encode()
    return json.loads(await link.request(subject, data, timeout=PATIENCE / 4, **options))


async def journal(member: Link) -> list[dict]:
    state = (await ask(member, "$JS.API.STREAM.INFO.meshd_JOURNAL"))["state"]
    return [
        (await ask(member, "$JS.API.STREAM.MSG.GET.meshd_JOURNAL", {"seq": seq}))["message"]
        for seq in range(state["first_seq"], state["last_seq"] + 1)
    ]


def test_a_submitter_submits_follows_and_cancels(secured: SecuredFleet):
    assert secured.cli("run", "--count", 3, "--", "echo", "{}").text == "0\n1\n2\n"
    job = secured.cli("submit", "--", "sleep", 600).text.strip()
    wait_until(lambda: secured.cli("status", job, "--json").json()["running"], "the item to start")
    secured.cli("cancel", job)
    secured.cli("wait", job, code=1)
    assert secured.cli("status", job, "--json").json()["state"] == "cancelled"


def test_any_nats_client_submits_and_hears_events(secured: SecuredFleet):
    async def scenario():
        async with secured.links() as (member, submitter):
            answer = await ask(submitter, "meshd.submit", JOB)
            job = answer["seq" if len(secured.servers) == 1 else "job"]
            assert (await ask(submitter, "meshd.api.wait", {"job": job}))["state"] == "done"
            events = await overhear(submitter, "meshd.events.999999")
            member.publish("meshd.to.submitter.events.999999", b"news")
            assert (await asyncio.wait_for(events.get(), PATIENCE)).data == b"news"

    asyncio.run(scenario())


@pytest.mark.parametrize("through", [None, "meshd.api.jobs", "meshd.submit"], ids=str)
def test_a_submitter_forges_nothing_and_purges_nothing(secured: SecuredFleet, through: str | None):
    """Directly, or as the reply subject of a request that the leader or the server answers."""

    async def scenario():
        async with secured.links() as (member, submitter):
            await ask(submitter, "meshd.api.submit", JOB)
            before = await journal(member)
            heard = [await overhear(member, subject) for subject in FORGED]
            for subject in FORGED + HARMFUL:
                if through is None:
                    submitter.publish(subject, b"{}", submitter.new_inbox())
                else:
                    submitter.publish(through, JOB if through == "meshd.submit" else b"{}", subject)
            # One connection's messages keep their order, so all of those are dealt with by now.
            job = (await ask(submitter, "meshd.api.submit", JOB))["job"]
            assert (await ask(submitter, "meshd.api.wait", {"job": job}))["state"] == "done"

            after = await journal(member)
            assert after[: len(before)] == before
            assert all("hdrs" in record for record in after), "a record without the leader's fence"
            submissions = await ask(member, "$JS.API.STREAM.INFO.meshd_SUBMISSIONS")
            assert submissions["state"]["first_seq"] == 1
            assert [each.qsize() for each in heard] == [0] * len(FORGED)

    asyncio.run(scenario())


def test_a_submitters_headers_cannot_empty_or_disable_a_stream(secured: SecuredFleet):
    async def scenario():
        async with secured.links() as (member, submitter):
            await ask(submitter, "meshd.submit", JOB)
            for headers in ({"Nats-Rollup": "all"}, {"Nats-Expected-Last-Msg-Id": "other"}):
                await ask(submitter, "meshd.submit", JOB, headers=headers)
            assert "job" in await ask(submitter, "meshd.api.submit", JOB)
            assert (await ask(member, "$JS.API.STREAM.INFO.meshd_SUBMISSIONS"))["state"]["first_seq"] == 1

    asyncio.run(scenario())


def test_a_submitter_hears_nothing_that_members_say(secured: SecuredFleet):
    async def scenario():
        async with secured.links() as (member, submitter):
            private = await overhear(submitter, "meshd.>")
            await (await overhear(member, "meshd.heartbeat.*")).get()
            await ask(submitter, "meshd.api.jobs", {})
            subjects = {private.get_nowait().subject for _ in range(private.qsize())}
            assert {each.split(".")[1] for each in subjects} - {"events"} == {"api"}

    asyncio.run(scenario())


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"user": None, "password": None}, "Authorization Violation"),
        ({"user": "member"}, "Authorization Violation"),
        ({"ca": issue([BusHost("127.0.0.2")]).authority}, "certificate verify failed"),
    ],
    ids=["no login", "the submitter's password as member", "another fleet's authority"],
)
def test_no_link_opens_with(secured: SecuredFleet, changes: dict, cause: str):
    with pytest.raises(BusError, match=cause):
        asyncio.run(Link(secured.login("client.toml").model_copy(update=changes)).open())


def test_the_right_login_gets_nothing_without_tls(secured: SecuredFleet):
    login = secured.login("client.toml")
    hello = json.dumps({"user": login.user, "pass": login.password.get_secret_value()})
    with socket.create_connection(secured.addresses[0], PATIENCE) as plain, plain.makefile("rb") as answers:
        assert b'"tls_required":true' in answers.readline()
        plain.sendall(f"CONNECT {hello}\r\nPING\r\n".encode())
        with suppress(ConnectionResetError):
            assert b"PONG" not in answers.read()


@pytest.mark.parametrize("secured", [3], indirect=True, ids=["three servers"])
def test_a_route_needs_the_bus_certificate(secured: SecuredFleet):
    host = BusHost(*secured.addresses[0])
    context = ssl.create_default_context(cafile=secured.files / "ca.pem")
    with (
        socket.create_connection((host.name, host.route_port), PATIENCE) as plain,
        pytest.raises((ssl.SSLError, ConnectionResetError), match=r"(?i)alert|reset"),
    ):
        context.wrap_socket(plain, server_hostname=host.name).recv(1)


def test_the_doctor_passes_a_sound_member_and_no_log_holds_a_password(secured: SecuredFleet):
    ran = secured.cli("doctor", "--config", secured.files / "member.toml", "--json", env=secured.member_env)
    states = {each["check"]: each["state"] for each in ran.json()}
    assert (states["certificate"], states["fleet"], states["member"]) == ("ok", "ok", "ok")
    said = ran.text + "".join(each.log() for each in (secured.daemon, *secured.servers))
    for file in ("member.toml", "client.toml"):
        assert secured.login(file).password.get_secret_value() not in said


def test_a_submitters_job_is_stored_while_no_daemon_runs(tmp_path_factory: pytest.TempPathFactory):
    with SecuredFleet(tmp_path_factory.mktemp("secured"), 1, supervised=False) as fleet:
        fleet.start().daemon.stop()
        job = fleet.cli("submit", "--", "echo", "kept").text.strip()
        fleet.daemon.start()
        fleet.wait_for_member()
        assert fleet.cli("results", job, "--follow").text == "kept\n"
