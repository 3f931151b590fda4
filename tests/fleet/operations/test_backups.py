"""Backups of a running fleet, and restoring them."""

import asyncio
import os
import stat
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from meshd.setup.access import open_store
from tests.fleet.harness import Fleet, Sandbox, wait_until
from tests.fleet.operations.site import Site
from tests.fleet.people.lab import Lab


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A backup of the embedded bus: a job with files, a forgotten one, and one that is half done."""
    with Sandbox(folder := tmp_path_factory.mktemp("saved")) as sandbox:
        ann = Lab.embedded(sandbox).add("ann")
        (folder / "data").write_bytes(os.urandom(3 << 20))
        ann.cli(
            "wait",
            ann.cli("submit", "--send", "data", "--", "sh", "-c", "cp data copy; echo ok").text.strip(),
        )
        ann.api("forget", job=ann.run(command=["true"]))
        script = f"echo {{}} >> {folder}/ran; [ {{}} = 0 ] || until [ -e {folder}/go ]; do sleep 0.05; done"
        job = ann.api("submit", command=["sh", "-c", script], count=2)["job"]
        wait_until(lambda: ann.api("status", job=job)["succeeded"], "one item")
        sandbox.cli("backup", "backup")
        assert "never overwrites" in sandbox.cli("backup", "backup", code=2).stderr
        assert "sudo" in ann.cli("backup", "hers", code=2).stderr
        assert "sudo" in ann.cli("restore", "backup", code=2).stderr
        assert "has 2 jobs" in sandbox.cli("restore", "backup", code=2).stderr
        assert ann.api("status", job=job)["succeeded"] == 1
    (folder / "go").touch()
    return folder, ann.address.bus.password


def check_restored(lab, saved):
    folder, password = saved
    ann = lab.add("ann")
    assert ann.address.bus.password == password
    assert ann.cli("results", 1).text == "ok\n"
    ann.cli("fetch", 1, "got")
    assert (lab.sandbox.folder / "got/0/copy").read_bytes() == (folder / "data").read_bytes()
    assert ann.refusal("status", job=2) == "unknown_job"
    ann.cli("wait", 3)
    assert (folder / "ran").read_text().split().count("0") == 1
    assert ann.run(command=["true"]) == 4


@pytest.mark.xdist_group("backups")
@pytest.mark.thorough
def test_the_embedded_bus_takes_a_whole_backup_and_refuses_any_other_file(saved, sandbox):
    whole, lab = (saved[0] / "backup").read_bytes(), Lab.embedded(sandbox)
    assert stat.S_IMODE((saved[0] / "backup").stat().st_mode) == 0o600
    bob, middle = lab.add("bob"), len(whole) // 2
    flipped = whole[:middle] + bytes([whole[middle] ^ 1]) + whole[middle + 1 :]
    for bad in (b"", b"text", whole[:middle], whole[:-1], whole[middle:], flipped):
        (sandbox.folder / "bad").write_bytes(bad)
        assert "cut short, damaged" in sandbox.cli("restore", "bad", code=2).stderr
    assert "no such file" in sandbox.cli("restore", "/dev/zero", code=2).stderr
    assert "stepped down" not in lab.daemon.log()

    assert "restored 2 jobs" in sandbox.cli("restore", saved[0] / "backup").stderr
    check_restored(lab, saved)
    assert bob.refusal("results", job=1) == "forbidden"


@pytest.mark.xdist_group("backups")
@pytest.mark.thorough
def test_a_restore_that_fails_or_is_cut_short_can_be_run_again(saved, sandbox):
    lab = Lab.embedded(sandbox)
    with zipfile.ZipFile(saved[0] / "backup") as whole, zipfile.ZipFile(sandbox.folder / "bad", "w") as bad:
        for name in whole.namelist():
            bad.writestr(name, b"junk" if name == "objects" else whole.read(name))
    assert "nothing was restored" in sandbox.cli("restore", "bad", code=3).stderr
    assert lab.daemons.api("jobs")["jobs"] == []

    async def close():
        async with open_store(lab.daemons.address) as store:
            await store.close("meshd restore")

    asyncio.run(close())
    wait_until(lambda: "closed for `meshd restore`" in lab.daemon.log(), "the daemon to say why")
    sandbox.cli("restore", saved[0] / "backup")
    check_restored(lab, saved)


@pytest.mark.thorough
@pytest.mark.parametrize("servers", [1, 3])
def test_an_installed_fleet_keeps_its_members_logins_through_a_restore(saved, tmp_path, servers):
    with Site(tmp_path, servers) as site:
        site.start().join("two")
        site.cli("restore", saved[0] / "backup", "--config", site.files / "member.toml")
        wait_until(lambda: site.up() == {"one", "two"}, "both members")
        check_restored(site.lab, saved)
        site.cli("backup", "again", "--config", "two.toml")
        if servers > 1:
            site.servers[0].stop()
            assert wait_until(lambda: site.admin.cli("results", 1, code=None).text, "the results") == "ok\n"


def test_nothing_is_deleted_while_a_backup_holds_it(fleet):
    fleet.start("a")
    job = fleet.wait(fleet.submit(command=["echo", "kept"]))["id"]

    def stored(stream):
        with fleet.connect() as connection:
            return connection.request(f"$JS.API.STREAM.INFO.meshd_{stream}", b"")["state"]

    assert not fleet.api("backup", backup="b")["renewed"]
    fleet.api("forget", job=job)
    for _ in range(600):
        fleet.api("uncordon", member="a")
    wait_until(lambda: stored("SNAPSHOTS")["messages"], "a snapshot")
    fleet.api("uncordon", member="a")
    assert (stored("RESULTS")["first_seq"], stored("JOURNAL")["first_seq"]) == (1, 1)
    assert fleet.api("backup", backup="b", keep="data")["renewed"]
    wait_until(lambda: stored("JOURNAL")["first_seq"] > 1, "the journal to be compacted")
    assert stored("RESULTS")["first_seq"] == 1
    fleet.api("backup", backup="b", keep="nothing")
    wait_until(lambda: stored("RESULTS")["first_seq"] > 1, "the results to go")


@pytest.mark.thorough
def test_backups_of_a_busy_fleet_have_whole_jobs(tmp_path):
    with Fleet(tmp_path / "busy") as fleet:
        fleet.start("a", cpus=2)
        stop, acknowledged, before = threading.Event(), [], []

        def churn():
            while not stop.is_set():
                script = "seq {} 30000 > out; echo {}"
                job = fleet.submit(command=["sh", "-c", script], count=4, collect=["out"])
                acknowledged.append(job)
                if fleet.wait(job)["id"] % 3:
                    fleet.api("forget", job=job)

        with ThreadPoolExecutor() as threads:
            churning = [threads.submit(churn) for _ in range(2)]
            try:
                for number in range(3):
                    wait_until(lambda number=number: len(acknowledged) > 15 * (number + 1), "more jobs")
                    before.append({job for job in acknowledged if job % 3 == 0})
                    fleet.cli("backup", tmp_path / f"backup{number}")
            finally:
                stop.set()
        for each in churning:
            each.result()

    for number, kept in enumerate(before):
        with Fleet(tmp_path / f"restored{number}") as fleet:
            fleet.start("b", cpus=2)
            fleet.cli("restore", tmp_path / f"backup{number}")
            jobs = [each["id"] for each in fleet.api("jobs")["jobs"]]
            assert kept <= set(jobs)
            for job in jobs:
                records = fleet.records(job)
                assert [each["stdout"] for each in records] == [f"{index}\n" for index in range(4)]
                for each in records:
                    fleet.api("download", job=job, object=each["files"]["object"], chunk=0)
