"""Measures transfers: `sudo make bench-field`. The large file needs six times its size in free disk."""

import argparse
import filecmp
import os
import shutil
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from tests.field.site import MIB, Site, enter_namespaces
from tests.fleet.harness import Daemon, Sandbox, wait_until
from tests.fleet.programs import shell

SLOTS, SECONDS_OF_DATA = 64, 50
_SENDER = "import socket, sys; socket.create_connection((sys.argv[1], 9000)).sendall(bytes(int(sys.argv[2])))"


def plain_tcp(site: Site, size: int) -> float:
    with socket.create_server((site.address, 9000)) as listener:
        site.spawn(*site.hosts["far"].within, sys.executable, "-c", _SENDER, site.address, size)
        with listener.accept()[0] as connection:
            began = time.monotonic()
            while connection.recv(MIB):
                pass
    return size / (time.monotonic() - began)


def link(folder: Path, mbit: int) -> None:
    rate = mbit * 1e6 / 8
    each = int(rate * SECONDS_OF_DATA / SLOTS)
    with Site(folder, disk=8192 * MIB) as site:
        site.start("head")
        site.start("far", cpus=SLOTS, election={"eligible": False})
        # The runners start here, outside the time.
        site.run(command=["sleep", "1"], count=SLOTS, members=["far"])
        site.hosts["far"].shape(mbit)
        tcp = plain_tcp(site, int(rate * 8))
        print(f"{mbit} Mbit, plain TCP: {tcp / rate:.0%} of the link", flush=True)

        def measure(what: str, documents: list[dict]) -> None:
            began = time.monotonic()
            for job in [site.submit(**document, members=["far"]) for document in documents]:
                assert site.wait(job, timeout=600)["state"] == "done"
            moved = each * SLOTS / (time.monotonic() - began)
            print(
                f"{mbit} Mbit, {what}: {moved / rate:.0%} of the link, {moved / tcp:.2f} of TCP", flush=True
            )

        measure(
            "collected", [shell(f"head -c {each} /dev/urandom > out") | {"collect": ["out"], "count": SLOTS}]
        )
        sent = []
        for _ in range(SLOTS):
            (folder / "data").write_bytes(os.urandom(each))
            sent.append(
                {"command": ["true"], "send": [{"path": "data", "sha256": site.upload(folder / "data")}]}
            )
        measure("sent", sent)
        print(f"{mbit} Mbit, members lost: {site.daemons['head'].log().count('member lost')}", flush=True)


@contextmanager
def peaks_of(sandbox: Sandbox) -> Iterator[dict[str, int]]:
    """By kind of process, the kernel's high-water mark of resident memory."""
    peaks, done = {}, threading.Event()

    def watch() -> None:
        while not done.wait(0.5):
            for process in sandbox.processes():
                with suppress(psutil.Error, OSError, IndexError):
                    named = (word for word in process.cmdline()[1:] if not word.startswith("-"))
                    python = process.name().startswith("python")
                    kind = (
                        " ".join(Path(word).name for word in islice(named, 2)) if python else process.name()
                    )
                    status = Path(f"/proc/{process.pid}/status").read_text()
                    peaks[kind] = max(peaks.get(kind, 0), int(status.split("VmHWM:")[1].split()[0]) << 10)

    threading.Thread(target=watch).start()
    try:
        yield peaks
    finally:
        done.set()


def large_file(folder: Path, gib: float) -> None:
    with Sandbox(folder) as sandbox:
        with open(folder / "data", "wb") as file:
            for _ in range(int(gib * 1024)):
                file.write(os.urandom(MIB))
        began = time.monotonic()
        shutil.copy(folder / "data", folder / "copy")
        os.sync()
        copying = time.monotonic() - began
        (folder / "copy").unlink()
        Daemon(sandbox, "solo", {"allow_adhoc": True}).start()
        wait_until(lambda: "solo" in sandbox.cli("members", code=None).text, "the member")
        steps = {
            "sent": ("submit", "--send", "data", "--collect", "out", "--", "mv", "data", "out"),
            "run and collected": ("wait", 1),
            "fetched": ("fetch", 1, "fetched"),
        }
        with peaks_of(sandbox) as peaks:
            for step, command in steps.items():
                began, process = time.monotonic(), sandbox.start_cli(*command)
                assert process.wait() == 0, process.stderr.read()
                seconds = time.monotonic() - began
                print(f"{gib:g} GiB {step}: {seconds:.0f} s, {seconds / copying:.1f} times cp", flush=True)
                print("  peak MiB so far:", {kind: size // MIB for kind, size in peaks.items()}, flush=True)
        assert filecmp.cmp(folder / "data", folder / "fetched/0/out", shallow=False)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tests.field.benchmarks", description=__doc__)
    parser.add_argument("--mbit", type=int, nargs="*", default=[10, 100])
    parser.add_argument("--gib", type=float, nargs="*", default=[10])
    args = parser.parse_args()
    enter_namespaces()
    for measure, values in ((link, args.mbit), (large_file, args.gib)):
        for value in values:
            with TemporaryDirectory() as folder:
                measure(Path(folder), value)


if __name__ == "__main__":
    main()
