"""Invitations, members' own logins, and their end, on a real bus with TLS."""

import asyncio
import socket
import threading
import tomllib

import pytest

from meshd.bus.link import BusError, Link
from meshd.client.tokens import address_in, token_for
from meshd.setup.fleet_files import issue
from meshd_protocol import codec
from meshd_protocol.messages import Heartbeat
from tests.fleet.harness import PATIENCE, wait_until
from tests.fleet.operations.site import Site
from tests.fleet.secured.secured import overhear

pytestmark = [pytest.mark.thorough, pytest.mark.xdist_group("joining")]


@pytest.fixture(scope="module", params=[1, 3])
def site(request, tmp_path_factory):
    with Site(tmp_path_factory.mktemp("site"), request.param) as made:
        yield made.start()


def refusal(site, token, name="late"):
    ran = site.cli("join", token, "--name", name, "--output", site.folder / "refused.toml", code=None)
    assert ran.code in (2, 3)
    assert not (site.folder / "refused.toml").exists()
    return ran.stderr


def test_a_token_lets_one_machine_in_with_the_fleets_settings_and_none_of_the_inviters_own(site):
    settings = site.folder / "settings.toml"
    own = 'name = "one"\ncpus = 64\nlabels = {room = "3"}\n'
    program = '[programs."say hi"]\ncommand = ["echo", "hi"]\n'
    settings.write_text(
        own + (site.files / "member.toml").read_text().replace("workstation", "server") + program
    )
    token = site.invite("--config", settings)
    site.join("ws 2.läb", token)
    written = tomllib.loads((site.folder / "ws 2.läb.toml").read_text())
    assert (written["allow_adhoc"], written["owner"], "cpus" in written) == (
        True,
        {"policy": "workstation"},
        False,
    )
    assert site.login("member.toml").password.get_secret_value() not in str(written) + token
    assert site.admin.cli("run", "--members", "ws 2.läb", "--program", "say hi").text == "hi\n"
    assert "ws 2.läb has used this token" in refusal(site, token)


def test_a_refused_name_leaves_the_token_good(site):
    token = site.invite()
    assert "another member is named 'one'" in refusal(site, token, "one")
    site.cli(
        "join",
        "-",
        "--name",
        "unborn",
        "--output",
        "unborn.toml",
        stdin=f"{token[:50]}\r\n {token[50:]}".encode(),
    )
    assert "another member is named 'unborn'" in refusal(site, site.invite(), "unborn")


def test_a_token_expires(site):
    token = site.invite("--expires", "3s")
    invitation = site.lab.caller("invited", token_for(site.admin.address, "x", "y"))
    invitation.address = address_in(token, invitation=True)

    def ended():
        try:
            invitation.ask("join", member="late")
        except BusError as error:
            return "Authorization" in error.message

    wait_until(ended, "the bus to drop the token")
    assert "expired" in refusal(site, token)


def test_each_kind_of_token_is_for_its_own_command(site):
    assert "give it to `meshd join`" in site.cli("login", site.invite(), code=2).stderr
    assert "give it to `meshd login`" in refusal(site, site.admin.cli("whoami", "--token").text)
    assert "not a whole token" in refusal(site, site.invite()[:-200])


def test_a_token_sends_its_password_to_no_other_bus(site):
    address = address_in(site.invite(), invitation=True)
    password = address.bus.password.get_secret_value()

    def token(**changes):
        changed = address.model_copy(update={"bus": address.bus.model_copy(update=changes)})
        return token_for(changed, address.bus.user, password)

    assert "CERTIFICATE_VERIFY_FAILED" in refusal(site, token(ca=issue(site.hosts).authority))
    heard = []
    with socket.create_server(("127.0.0.1", 0)) as plain:

        def greet():
            with plain.accept()[0] as client:
                client.sendall(b'INFO {"auth_required": true, "max_payload": 1024}\r\n')
                heard.append(client.recv(4096))
            plain.close()

        (thread := threading.Thread(target=greet)).start()
        refusal(site, token(servers=[f"tls://127.0.0.1:{plain.getsockname()[1]}"]))
        thread.join()
    assert heard == [b""]


def test_a_token_can_do_nothing_but_join(site):
    async def ask(subject):
        await (link := Link(address_in(site.invite(), invitation=True).bus)).open()
        try:
            with pytest.raises(BusError):
                await link.request(subject, b"{}", timeout=0.5)
        finally:
            await link.close()

    for subject in ("meshd.api.members", "meshd.submit", "$JS.API.STREAM.INFO.meshd_JOURNAL"):
        asyncio.run(ask(subject))


def test_a_member_can_speak_under_no_other_name(site):
    daemon = site.join("honest")

    async def pose():
        await (link := Link(site.as_member("honest").address.bus)).open()
        heard = await overhear(link, "meshd.heartbeat.honest")
        beat = codec.decode(Heartbeat, (await asyncio.wait_for(heard.get(), PATIENCE)).data)
        forged = beat.model_copy(update={"member": beat.member.model_copy(update={"name": "forged"})})
        for name in ("honest", "forged"):
            link.publish(f"meshd.heartbeat.{name}", codec.encode(forged))
        await link.close()

    asyncio.run(pose())
    assert "forged" not in {each["name"] for each in site.admin.api("members")["members"]}
    daemon.stop()
    renamed = site.cli("serve", "--config", "honest.toml", env={"MESHD_CONFIG_NAME": "other"}, code=2)
    assert "cannot be used under the name 'other'" in renamed.stderr


def test_revoking_cuts_one_member_off_and_its_item_runs_elsewhere(site):
    stolen, kept = site.join("stolen"), site.join("kept")
    script = '[ "$MESHD_MEMBER" = kept ] || sleep 600'
    site.admin.cli("cordon", "kept")
    job = site.admin.api("submit", command=["sh", "-c", script], members=["stolen", "kept"])["job"]
    wait_until(lambda: site.admin.api("status", job=job)["running"], "the item")
    site.admin.cli("uncordon", "kept")
    assert "is up" in site.admin.cli("member", "forget", "stolen", code=2).stderr

    site.admin.cli("member", "revoke", "stolen")
    with pytest.raises(BusError, match="Authorization Violation"):
        site.as_member("stolen").ask("members")
    site.admin.cli("wait", job)
    assert "stolen" not in site.up()
    assert "lost the bus" not in kept.log() + site.daemon.log()

    assert "eof_received" not in stolen.log()
    site.admin.cli("member", "revoke", "stolen")
    site.admin.cli("member", "forget", "stolen")
    assert "stolen" not in site.admin.cli("members").text
    assert "no member named" in site.admin.cli("member", "forget", "stolen", code=2).stderr
    stolen.stop()
    site.join("stolen")


def test_a_fleet_moves_off_the_shared_login_and_a_revoked_leader_knows_no_password(tmp_path):
    with Site(tmp_path) as site:
        site.start()
        assert "no other member could lead" in site.admin.cli("member", "revoke", "one", code=2).stderr
        site.join("two")
        assert "also cut off one" in site.admin.cli("member", "revoke", "--shared-login", code=2).stderr

        site.daemon.stop()
        wait_until(lambda: site.up() == {"two"}, "one to leave")
        site.join("one")
        site.admin.cli("member", "revoke", "--shared-login")
        with pytest.raises(BusError, match="Authorization Violation"):
            site.lab.daemons.ask("members")

        site.admin.cli("member", "revoke", "two")
        assert site.admin.cli("run", "--", "sh", "-c", "echo $MESHD_MEMBER").text == "one\n"
        site.servers[0].stop()
        site.servers[0].start()
        wait_until(lambda: site.up() == {"one"}, "the fleet to be back")
        stored = b"".join(path.read_bytes() for path in site.buses[0].store.rglob("*") if path.is_file())
        assert site.as_member("one").address.bus.password.get_secret_value().encode() not in stored
        with pytest.raises(BusError, match="Authorization Violation"):
            site.as_member("two").ask("members")


def test_a_forgotten_member_stays_forgotten_under_the_next_leader(fleet):
    *_, third = fleet.start("a", "b", "c")
    job = fleet.submit(command=["true"], members=["absent"])
    fleet.api("cordon", member="c")
    third.stop()
    wait_until(lambda: not fleet.members()["c"]["up"], "c to leave")
    fleet.cli("member", "forget", "c")
    assert [each["member"] for each in fleet.api("explain", job=job)["picks"]] == ["a", "b"]
    fleet.leader().kill()
    assert fleet.members().keys() == {"a", "b"}
    third.start()
    fleet.wait_up("c")
    assert not fleet.members()["c"]["cordoned"]
    assert "no certificate authority" in fleet.cli("invite", code=2).stderr
