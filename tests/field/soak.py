"""Three servers and three members under one fault after another. `SOAK_SECONDS` says for how long."""

import hashlib
import itertools
import os
import random
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest

from meshd import Client
from tests.field.site import MIB
from tests.fleet.files.objects import stored
from tests.fleet.harness import wait_until

SECONDS = float(os.environ.get("SOAK_SECONDS", 1))
ITEMS = 12
# Its file and its output both follow from the sent file and its index.
ITEM = "sleep 0.3; (echo {}; cat data) > out; sha256sum < out; [ {} != 0 ] || od -An -v -tx1 data"


def one_round(site, client, name):
    """Returns the job, with every record and file checked."""
    (folder := site.folder / name).mkdir()
    (folder / "data").write_bytes(data := os.urandom(600_000))
    job = client.submit(command=["sh", "-c", ITEM], count=ITEMS, send=[folder / "data"], collect=["out"])
    records = sorted(job.results(), key=lambda record: record["index"])
    assert [(each["index"], each.get("error")) for each in records] == [
        (index, None) for index in range(ITEMS)
    ]
    assert job.fetch(folder) == ITEMS
    for index, record in enumerate(records):
        content = f"{index}\n".encode() + data
        assert (folder / str(index) / "out").read_bytes() == content
        digest, _, dump = record["stdout"].partition("\n")
        assert digest.split()[0] == hashlib.sha256(content).hexdigest()
        assert bytes.fromhex(dump) == (b"" if index else data)
    shutil.rmtree(folder)
    return job, records


def work(site, who, until):
    """Each job is read once more a few rounds later, and so after other faults, before it is forgotten."""
    kept, rounds = [], 0
    with Client(site.url) as client:
        while not until.is_set() or kept:
            if not until.is_set():
                kept.append(one_round(site, client, f"{who}-{(rounds := rounds + 1)}"))
            if until.is_set() or len(kept) > 3:
                job, records = kept.pop(0)
                assert sorted(job.results(), key=lambda record: record["index"]) == records
                job.forget()
    return rounds


class Faults:
    def __init__(self, site):
        self._site, self._random = site, random.Random(1)
        self.all = self.cut_member, self.kill_member, self.cut_server, self.kill_server, self.fill_disk
        self.all += (site.cut_the_power,)

    def cut_member(self):
        with self._site.hosts[self._random.choice("abc")].cut_off():
            self._last()

    def kill_member(self):
        """Never `a`, so that whatever it leaks adds up."""
        (daemon := self._site.daemons[self._random.choice("bc")]).kill()
        self._last()
        daemon.start()

    def cut_server(self):
        with self._random.choice(self._site.servers).host.cut_off():
            self._last()

    def kill_server(self):
        (server := self._random.choice(self._site.servers)).kill()
        self._last()
        server.start()

    def fill_disk(self):
        (disk := self._random.choice(self._site.servers).disk).leave_free(0)
        self._last()
        disk.make_room()

    def _last(self):
        time.sleep(self._random.uniform(2, 9))


def footprint(site):
    processes = {name: psutil.Process(daemon.pid) for name, daemon in site.daemons.items()}
    streams = {each["stream"]: each["used"] for each in site.api("store")["streams"]}
    return {
        "memory": {name: each.memory_info().rss // MIB for name, each in processes.items()},
        "descriptors": {name: each.num_fds() for name, each in processes.items()},
        "stored": streams["results"] + streams["objects"],
        "own streams": streams["journal"] + streams["submissions"] + streams["snapshots"],
    }


def leaks(before, after):
    """Any member may lead at either time, so each is compared with the largest."""
    most = {
        "stored": 0,
        "own streams": MIB,
        "memory": max(before["memory"].values()) * 1.15,
        "descriptors": max(before["descriptors"].values()) + 2,
    }
    found = after | {name: max(after[name].values()) for name in ("memory", "descriptors")}
    return [name for name in most if found[name] > most[name]]


def await_progress(site, workers):
    def ended():
        for worker in (each for each in workers if each.done()):
            worker.result()
        return max((job["id"] for job in site.api("jobs")["jobs"] if job["state"] == "done"), default=0)

    site.wait_up("a", "b", "c")
    last = ended()
    wait_until(lambda: ended() > last + 1, "jobs to end again", timeout=120)


@pytest.mark.timeout(SECONDS + 600)
def test_every_record_and_file_is_right_and_nothing_leaks(make_site):
    site = make_site(servers=3)
    # So that the cache of sent files is as full at the first look as at the last.
    site.start("a", "b", "c", cpus=2, files={"cache_bytes": "2MiB"})
    with Client(site.url) as client:
        for number in range(3):
            one_round(site, client, f"warm-{number}")[0].forget()
    before, faults, until, struck = footprint(site), Faults(site), threading.Event(), 0

    with ThreadPoolExecutor() as pool:
        workers, end = [pool.submit(work, site, who, until) for who in ("x", "y")], time.monotonic() + SECONDS
        try:
            for fault in itertools.cycle(faults.all):
                print(time.strftime("%X"), fault.__name__, flush=True)
                fault()
                await_progress(site, workers)
                if (struck := struck + 1) >= len(faults.all) and time.monotonic() > end:
                    break
        finally:
            until.set()
        rounds = sum(worker.result() for worker in workers)

    assert site.api("jobs")["jobs"] == []
    with suppress(TimeoutError):
        wait_until(lambda: not leaks(before, footprint(site)), "all to be as it began", timeout=60)
    after = footprint(site)
    print(f"{struck} faults, {rounds} jobs, {rounds * ITEMS} items\nbefore: {before}\nafter: {after}")
    assert (stored(site), leaks(before, after)) == ({}, [])
