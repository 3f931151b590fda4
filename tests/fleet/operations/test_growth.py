"""From one bus host to three, with real servers."""

import asyncio
import os

import pytest

from meshd.setup.growth import place_among
from meshd.setup.hosts import BusHost
from meshd_protocol.errors import MeshdError
from tests.fleet.harness import wait_until
from tests.fleet.operations.site import Site


@pytest.fixture
def site(tmp_path):
    with Site(tmp_path) as made:
        yield made.start()


async def grow(site):
    helpers = (asyncio.to_thread(asyncio.run, site.growth(number).add_host(number)) for number in (2, 3))
    await asyncio.gather(site.growth(1).lead(), *helpers)


class CutShortError(Exception):
    pass


def cut_short(bus, step, *, after):
    """Makes a step of the first host end the command, once."""

    def instead(*arguments):
        delattr(bus, step)
        if after:
            getattr(bus, step)(*arguments)
        raise CutShortError

    setattr(bus, step, instead)


@pytest.mark.thorough
@pytest.mark.parametrize("cut", [None, ("configure", False), ("configure", True), ("stop", True)], ids=str)
def test_every_job_outlives_growth_and_the_first_host(site, cut):
    site.join("two")
    admin, ran = site.admin, site.folder / "ran"
    (site.folder / "data").write_bytes(data := os.urandom(3 << 20))
    ended = admin.cli("submit", "--send", "data", "--", "sh", "-c", "cp data copy; echo ok").text.strip()
    admin.api("forget", job=(forgotten := admin.run(command=["true"])))
    script = f"echo ran >> {ran}; until [ -e {site.folder}/go ]; do sleep 0.05; done; echo long"
    running = admin.api("submit", command=["sh", "-c", script], members=["two"])["job"]
    wait_until(ran.exists, "the long item")

    if cut:
        cut_short(site.buses[0], cut[0], after=cut[1])
        with pytest.raises(CutShortError):
            asyncio.run(grow(site))
        if not cut[1]:
            assert admin.cli("results", ended).text == "ok\n"
    asyncio.run(grow(site))
    asyncio.run(grow(site))
    assert not (site.buses[0].store / "growing").exists()

    # This client and the members have only ever been given the first host.
    wait_until(lambda: list(site.folder.glob("two.state/servers-*")), "the member to learn of the hosts")
    admin.cli("members")
    site.buses[0].service.kill()
    site.daemon.kill()
    (site.folder / "go").touch()
    assert (
        wait_until(lambda: admin.cli("results", "--follow", running, code=None).text, "its end") == "long\n"
    )
    assert ran.read_text() == "ran\n"
    admin.cli("fetch", ended, "got")
    assert (site.folder / "got/0/copy").read_bytes() == data
    admin.cli("status", forgotten, code=2)
    assert int(admin.cli("submit", "--", "true").text) == running + 1
    findings = admin.cli("doctor", "--json", code=1).json()
    assert sorted(each["state"] for each in findings if each["check"] == "bus server") == [
        "failed",
        "ok",
        "ok",
    ]


def test_a_host_that_does_not_fit_is_refused_before_anything_is_touched(site):
    before = site.buses[0].file.read_text()
    (site.buses[2].store / "jetstream/MEMBERS/streams/meshd_JOURNAL").mkdir(parents=True)

    async def try_to_grow():
        leading = asyncio.create_task(site.growth(1).lead())
        with pytest.raises(MeshdError, match="names other hosts"):
            await site.growth(2, hosts=[*site.hosts[:2], BusHost("127.0.0.9")]).add_host(2)
        with pytest.raises(MeshdError, match="holds a bus's jobs"):
            await site.growth(3).add_host(3)
        leading.cancel()

    asyncio.run(try_to_grow())
    assert [bus.file.exists() and bus.file.read_text() for bus in site.buses] == [before, False, False]
    assert site.admin.cli("run", "--", "echo", "on").text == "on\n"
    assert "stepped down" not in site.daemon.log()


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["198.51.100.1", "198.51.100.2", "198.51.100.1"], "have to differ"),
        (["localhost", "198.51.100.2", "198.51.100.3"], "no other machine can reach"),
        (["198.51.100.1", "198.51.100.2", "198.51.100.3"], "run this on each of"),
    ],
)
def test_hosts_that_cannot_be_a_bus_are_refused(names, cause):
    with pytest.raises(MeshdError, match=cause):
        place_among(list(map(BusHost, names)), None)
