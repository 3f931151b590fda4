"""Power cuts, and disks that are small or full."""

import os

import psutil
import pytest

from meshd.bus.server import SYNC_SINCE, server_version
from tests.field.site import MIB, Disk
from tests.fleet.harness import Daemon, find_server, wait_until
from tests.fleet.programs import shell


def sizes(site):
    return {each["stream"]: each["size"] for each in site.api("store")["streams"]}


@pytest.fixture
def served(sandbox):
    """`meshd serve` with its embedded bus, and the small disk that it is on."""
    disk = Disk(sandbox.folder / "disk", 400 * MIB)
    config = {"state_dir": disk.path / "state", "allow_adhoc": True, "owner": {"policy": "off"}}
    daemon = Daemon(sandbox, "solo", config).start()
    wait_until(lambda: (disk.path / "state/bus/login.json").exists(), "the bus")
    yield daemon, disk
    sandbox.close()
    disk.remove()


@pytest.mark.parametrize("kind", ["ext4", "xfs"])
def test_a_power_cut_loses_nothing_that_was_acknowledged(make_site, kind):
    site = make_site(kind=kind, disk=512 * MIB)
    (daemon,) = site.start("a")
    ran = site.submit(**shell("head -c 2M /dev/urandom > out; sha256sum < out"), collect=["out"], count=3)
    records = site.records(ran)
    daemon.kill()
    with site.connect() as bus:
        jobs = [
            bus.request("meshd.submit", {"command": ["true"], "members": ["b"]})["seq"] for _ in range(300)
        ]

    site.cut_the_power()

    daemon.start()
    wait_until(lambda: site.api("jobs")["open"] == len(jobs), "every acknowledged job")
    assert site.records(ran) == records
    site.cli("fetch", ran, "fetched")
    assert os.path.getsize(site.folder / "fetched/2/out") == 2 * MIB


def test_a_power_cut_loses_nothing_of_the_embedded_bus(sandbox, served):
    daemon, disk = served
    job = sandbox.cli("submit", "--", "echo", "kept").text.split()[0]
    assert sandbox.cli("results", job).text == "kept\n"

    for process in daemon.descendants():
        process.suspend()
    daemon.freeze()
    disk.copy_as_written()
    for process in sandbox.processes():
        process.kill()
    daemon.process.wait()
    disk.go_back_to_copy()

    daemon.start()
    wait_until(lambda: sandbox.cli("results", job, code=None).text == "kept\n", "the job's results")


def test_a_file_system_that_cannot_keep_the_promise_is_named_with_the_fix(make_site):
    site = make_site(kind="btrfs", disk=512 * MIB)
    warned = "on btrfs can lose the latest jobs in a power cut; install nats-server" in site.bus.log()
    assert warned == (server_version(find_server()) < SYNC_SINCE)


def test_a_bus_that_restarts_on_a_fuller_disk_keeps_every_stream_whole(make_site):
    site = make_site(disk=8192 * MIB)
    site.start("a")
    job = site.submit(**shell("yes | head -c 50M"), count=4)
    site.wait(job)
    before = sizes(site)

    site.bus.stop()
    site.bus.disk.leave_free(100 * MIB)
    site.bus.start()

    assert site.cli("results", job).stdout == b"y\n" * (100 * MIB)
    assert all(size >= before[stream] for stream, size in sizes(site).items())


def test_a_disk_of_a_few_hundred_mib_serves_a_fleet_and_leaves_its_owner_room(make_site):
    site = make_site(disk=300 * MIB)
    site.start("a")
    free = psutil.disk_usage(site.bus.disk.path).free

    job = site.submit(**shell("head -c 8M /dev/urandom > out"), collect=["out"], count=100)

    def filled():
        status = site.status(job)
        return "full" in (status["reason"] or "") or "quota" in (status["reason"] or "")

    wait_until(filled, "the store to fill")
    assert site.status(job)["succeeded"] >= 8
    assert psutil.disk_usage(site.bus.disk.path).free > free / 4
    assert "NEARLY FULL" in site.cli("top").text
    assert "nearly full" in site.cli("doctor", code=None).text


def test_the_installed_bus_resumes_after_its_disk_was_full(make_site):
    site = make_site(disk=512 * MIB)
    site.start("a")
    earlier = site.submit(**shell("echo earlier"))
    records = site.records(earlier)
    job = site.submit(**shell("sleep 0.1; yes $MESHD_INDEX | head -c 600K"), count=40)
    wait_until(lambda: site.status(job)["succeeded"], "the job to begin")

    site.bus.disk.leave_free(0)
    wait_until(
        lambda: f"the disk that holds {site.bus.store} is full" in site.bus.log(), "the bus to say why"
    )
    site.bus.disk.make_room()

    assert site.wait(job)["succeeded"] == 40
    assert site.records(earlier) == records
    expected = b"".join((f"{index}\n".encode() * 600 * 512)[: 600 << 10] for index in range(40))
    assert site.cli("results", job).stdout == expected


def test_the_embedded_bus_resumes_after_its_disk_was_full(sandbox, served):
    daemon, disk = served
    run = sandbox.start_cli("run", "--array", "1-60", "--", "sh", "-c", "sleep 0.1; printf %5000s {}")
    assert run.stdout.read(1)

    disk.leave_free(0)
    wait_until(lambda: "is full; the bus resumes" in daemon.log(), "the daemon to say why")
    disk.make_room()

    assert sorted(map(int, run.stdout.read().replace(b"  ", b" ").split())) == list(range(1, 61))
    assert run.wait() == 0


def test_fewer_items_run_at_once_when_the_scratch_disk_holds_few_copies(make_site):
    site = make_site()
    scratch = site.disk("scratch", 100 * MIB)
    site.start("a", cpus=16, files={"scratch": scratch.path / "scratch"})
    (site.folder / "data").write_bytes(os.urandom(32 * MIB))

    ran = site.cli("run", "--send", "data", "--array", "1-32", "--", "sh", "-c", "sleep 0.2; wc -c < data")

    assert ran.text.split() == [str(32 * MIB)] * 32
