"""Getting a login and using it: by a token, and on a member with no set-up."""

import asyncio
import json
import os
import stat
import tomllib
from contextlib import suppress
from pathlib import Path

import pytest

from meshd.bus.link import BusError, Link
from tests.fleet.harness import PATIENCE, Sandbox, Server, wait_until
from tests.fleet.people.lab import Lab
from tests.fleet.secured.secured import SecuredFleet

pytestmark = pytest.mark.thorough


@pytest.fixture
def laptop(tmp_path):
    with Sandbox(tmp_path / "laptop") as sandbox:
        yield sandbox


def test_a_token_is_all_that_a_person_needs(any_lab, laptop):
    token = any_lab.daemons.cli("user", "add", "zoë.b@lab").text
    assert len(token.split()) == 1
    # As a mail program leaves it.
    laptop.cli("login", "-", stdin=f"\ufeff {token[:40]}\r\n{token[40:]}\r\n".encode())

    file = Path(laptop.env["XDG_CONFIG_HOME"], "meshd/client.toml")
    assert (stat.S_IMODE(file.stat().st_mode), tomllib.loads(file.read_text())["bus"]["user"]) == (
        0o600,
        "zoë.b@lab",
    )
    assert laptop.cli("whoami").text == "zoë.b@lab\n"
    assert (
        laptop.cli("whoami", "--token").text == token == any_lab.daemons.cli("user", "add", "zoë.b@lab").text
    )
    assert laptop.cli("run", "--scratch", "--", "sh", "-c", "ls -A; basename $HOME").text == "zoë.b@lab\n"
    assert "for administrators" in laptop.cli("cordon", "one", code=2).stderr


def test_a_bad_token_changes_nothing_and_another_login_is_kept(lab, laptop):
    first, second, gone = (
        lab.daemons.cli("user", "add", name).text.strip() for name in ("ann", "bob", "gone")
    )
    lab.daemons.cli("user", "remove", "gone")
    laptop.cli("login", first)
    assert "not a whole login token" in laptop.cli("login", second[:-9], code=2).stderr
    assert "Authorization Violation" in laptop.cli("login", gone, code=3).stderr
    assert laptop.cli("whoami").text == "ann\n"
    assert "client.toml.earlier-1" in laptop.cli("login", second).stderr
    assert laptop.cli("whoami", "--json").json()["user"] == "bob"


def test_limits_are_set_listed_and_put_back(lab):
    person = lab.add("cy")
    lab.daemons.cli("user", "set", "cy", "--max-cpus", 1, "--max-bytes", "100KiB", "--max-priority", 5)
    lab.daemons.cli("user", "set", "cy", "--max-cpus", "default")
    (row,) = (each for each in person.cli("user", "list", "--json").json() if each["user"] == "cy")
    assert (row["max_cpus"], row["max_bytes"], row["max_priority"]) == (None, 100 << 10, 5)
    assert "0 B of 100 KiB" in person.cli("user", "list").text
    (lab.sandbox.folder / "large").write_bytes(bytes(200_000))
    assert "max_bytes" in person.cli("submit", "--send", "large", "--", "true", code=2).stderr
    assert "nobody named" in lab.daemons.cli("user", "set", "nobody", "--max-gpus", 1, code=2).stderr


def test_a_checkpoint_counts_as_stored_until_its_item_succeeds(lab):
    person, go = lab.add("di"), lab.sandbox.folder / "go"
    script = f'head -c 300000 /dev/zero > "$MESHD_CHECKPOINT/state"; until [ -e {go} ]; do sleep 0.05; done'
    job = person.api("submit", command=["sh", "-c", script], checkpoint=True, checkpoint_every=0.1)["job"]
    wait_until(lambda: person.api("whoami")["stored_bytes"] > 300_000, "the checkpoint to count")
    go.touch()
    assert person.api("wait", job=job, timeout=8)["state"] == "done"
    assert person.api("whoami")["stored_bytes"] < 10_000


def test_the_views_of_a_fleet_show_anothers_job_without_its_command(lab):
    owner, other = lab.add("ann"), lab.add("bob")
    job = owner.api("submit", command=["sh", "-c", "sleep 600 # hush"])["job"]
    for view in (("top",), ("top", "--json"), ("jobs",), ("status", job), ("members", "--json")):
        text = other.cli(*view).text
        assert ("hush" in text, "ann" in text or view[0] == "members") == (False, True), text
    owner.api("cancel", job=job)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root is known to every machine")
def test_on_a_member_root_is_an_administrator_with_no_set_up(lab, laptop):
    me = laptop.cli(
        "whoami", "--json", env={"MESHD_CONTROL_SOCKET": lab.sandbox.folder / "control.sock"}
    ).json()
    assert (me["user"], me["admin"]) == ("root", True)


def test_an_embedded_bus_of_format_1_keeps_its_jobs_and_its_people_outlast_a_restart(tmp_path):
    """Format 1 has one login and no accounts, as the first server here."""
    with Sandbox(tmp_path) as sandbox:
        old = Server(sandbox, "old").start()
        daemon = Lab.daemon_for(sandbox, bus={"servers": [old.url]}, allow_adhoc=True).start()
        job = sandbox.cli("submit", "--server", old.url, "--", "echo", "kept").text.strip()
        sandbox.cli("wait", "--server", old.url, job)
        assert (daemon.stop(), old.stop() is not None) == (0, True)
        (daemon.state_dir / "bus").mkdir()
        old.store.rename(daemon.state_dir / "bus/store")

        lab = Lab.embedded(sandbox)
        assert sandbox.cli("results", job).text == "kept\n"
        person = lab.add("ann")
        lab.daemon.stop()
        lab.daemon.start()
        wait_until(lambda: sandbox.cli("members", code=None).code == 0, "the fleet to be back")
        assert person.cli("run", "--", "echo", "again").text == "again\n"


def test_a_persons_job_is_stored_as_theirs_while_no_daemon_runs_after_the_bus_restarts(tmp_path):
    with SecuredFleet(tmp_path, 1) as fleet:
        person = Lab(fleet.start(), fleet.daemon, fleet.login("member.toml")).add("ann")
        fleet.daemon.stop()
        fleet.servers[0].stop()
        fleet.servers[0].start()
        wait_until(lambda: fleet.servers[0].log().count("Server is ready") == 2, "the bus")
        job = person.cli("submit", "--", "echo", "kept").text.strip()
        fleet.daemon.start()
        fleet.wait_for_member()
        assert person.cli("results", job, "--follow").text == "kept\n"
        assert "belongs to ann" in fleet.cli("results", job, code=2).stderr


def test_a_server_that_was_down_learns_who_came_and_went(tmp_path):
    with SecuredFleet(tmp_path, 3) as fleet:
        lab = Lab(fleet.start(), fleet.daemon, fleet.login("member.toml"))
        lab.add("gone")
        fleet.servers[2].stop()
        for name in ("gone", "submitter"):
            lab.daemons.api("user_remove", user=name)
        lab.daemons.api("user_add", user="new")
        fleet.servers[2].start()

        def names():
            logins = json.loads((fleet.files / "store-3/logins.json").read_text())
            return [*logins["passwords"], *["submitter"] * logins["shared"]]

        wait_until(lambda: names() == ["new"], "the server to catch up")
        only_there = {"NATS_URL": fleet.login("member.toml").servers[2]}
        assert lab.add("new").cli("run", "--", "echo", "in", env=only_there).text == "in\n"
        assert "Authorization Violation" in fleet.cli("jobs", code=3).stderr


def test_people_who_are_at_work_while_others_are_added_still_get_answers(any_lab):
    ann = any_lab.add("busy")
    each_server = [ann.address.bus.model_copy(update={"servers": [url]}) for url in ann.address.bus.servers]

    async def keep_asking(link):
        while True:
            with suppress(BusError):
                await link.request("meshd.api.whoami", b"{}", timeout=0.002)

    async def add_people():
        for link in (links := list(map(Link, each_server))):
            await link.open()
        asking = [asyncio.create_task(keep_asking(link)) for link in links]
        try:
            for number in range(15):
                await asyncio.to_thread(any_lab.daemons.api, "user_add", user=f"u{number}")
                for link in links:
                    assert (await asyncio.wait_for(who(link), PATIENCE))["user"] == "busy"
        finally:
            for each in asking:
                each.cancel()
            for link in links:
                await link.close()

    async def who(link):
        while True:
            with suppress(BusError):
                return json.loads(await link.request("meshd.api.whoami", b"{}"))

    asyncio.run(add_people())
