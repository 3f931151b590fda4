"""Slow links, and links that drop."""

import hashlib
import os
import pty

import pytest

from tests.field.site import MIB
from tests.fleet.harness import wait_until
from tests.fleet.programs import Gate, shell

FOLLOWER = {"election": {"eligible": False}}


def objects_used(site):
    return next(each["used"] for each in site.api("store")["streams"] if each["stream"] == "objects")


def slow_member(site, mbit, **config):
    """Its link is shaped, and the leader's is not."""
    site.start("head", labels={"role": "head"})
    site.start("far", **FOLLOWER, **config)
    site.hosts["far"].shape(mbit)


def test_uploads_that_fill_a_link_do_not_get_its_member_lost(make_site, tmp_path):
    site, gate = make_site(), Gate(tmp_path)
    slow_member(site, 20, cpus=33)
    bystander = site.submit(command=gate.command, members=["far"])
    started = gate.wait_for()

    job = site.submit(**shell("head -c 2M /dev/urandom > out"), count=32, collect=["out"], members=["far"])

    wait_until(lambda: site.status(job)["transfers"], "status to show the transfer")
    assert site.wait(job, timeout=180)["succeeded"] == 32
    gate.open()
    assert (site.wait(bystander)["state"], gate.wait_for()) == ("done", started)
    assert "member lost" not in site.daemons["head"].log()
    assert 64 * MIB < objects_used(site) < 65 * MIB


def test_a_file_reaches_a_member_on_a_link_that_takes_seconds_for_each_chunk(make_site):
    site = make_site()
    slow_member(site, 1.5)
    (site.folder / "data").write_bytes(data := os.urandom(2 * MIB))

    screen, terminal = pty.openpty()
    command = ("run", "--send", "data", "--members", "far", "--", "cat", "data")
    run = site.start_cli(*command, stderr=terminal, env={"TERM": "xterm", "COLUMNS": 120})
    wait_until(lambda: site.api("jobs")["jobs"], "the job")
    wait_until(lambda: "fetching" in site.cli("status", site.only_job()).text, "status to show the transfer")

    assert run.communicate(timeout=120)[0] == data
    os.close(terminal)
    with open(screen, "rb", buffering=0) as shown:
        assert b"fetching" in shown.read(1 << 16)
    assert "member lost" not in site.daemons["head"].log()


@pytest.mark.parametrize("leads", [False, True], ids=["follower", "leader"])
def test_an_item_outlasts_a_link_that_keeps_dropping(make_site, tmp_path, leads):
    site, gate = make_site(), Gate(tmp_path)
    for name in ("far", "head") if leads else ("head", "far"):
        site.start(name)
    job = site.submit(command=gate.command, members=["far"])
    started = gate.wait_for()

    for _ in range(4):
        with site.hosts["far"].cut_off():
            wait_until(lambda: not site.members()["far"]["up"], "the member to be lost")
        site.wait_up("far")

    gate.open()
    assert (site.wait(job)["state"], gate.wait_for()) == ("done", started)


def test_a_transfer_goes_on_where_a_cut_stopped_it(make_site):
    site = make_site()
    slow_member(site, 20)
    script = "head -c 24M /dev/urandom > out; sha256sum < out"
    job = site.submit(**shell(script), collect=["out"], members=["far"])
    wait_until(lambda: objects_used(site) > 8 * MIB, "a third of the file")

    with site.hosts["far"].cut_off():
        wait_until(lambda: not site.members()["far"]["up"], "the member to be lost")

    (record,) = site.records(job)
    site.cli("fetch", job, "fetched")
    with open(site.folder / "fetched/0/out", "rb") as file:
        assert record["stdout"].split()[0] == hashlib.file_digest(file, "sha256").hexdigest()
    assert objects_used(site) < 26 * MIB


def test_a_leader_on_a_slow_link_keeps_its_term_while_files_pass_through_it(make_site):
    site = make_site()
    for name in ("far", "near"):
        site.start(name)
    site.hosts["far"].shape(2)
    (site.folder / "data").write_bytes(data := os.urandom(MIB))

    options = ("--send", "data", "--output", "fetched", "--members", "near", "--count", 2)
    assert site.start_cli("run", *options, "--", "cp", "data", "out").wait(200) == 0

    assert [(site.folder / f"fetched/{index}/out").read_bytes() for index in (0, 1)] == [data] * 2
    assert "elected" not in site.daemons["near"].log()
    assert "member lost" not in site.daemons["far"].log()
