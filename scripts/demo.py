"""Counts the primes below a billion on a fleet of three members, and kills the leader on the way.

Everything listens on loopback and lives in a temporary folder, which goes when the demo ends.
"""

import json
import os
import secrets
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from meshd import MeshdError
from meshd.bus.embedded import find_server

MEMBERS = ("ada", "grace", "linus")
BLOCKS = 1000
PRIMES = 50_847_534
PATIENCE = 120
MESHD = (sys.executable, "-m", "meshd")


class Fleet:
    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack
        self._folder = Path(stack.enter_context(TemporaryDirectory(prefix="meshd-demo-")))
        self._env = {k: v for k, v in os.environ.items() if not k.startswith(("NATS_", "MESHD_"))}
        self.processes: dict[str, subprocess.Popen[bytes]] = {}

    def start_bus(self) -> None:
        password = secrets.token_hex()
        config = f"""
            listen: "127.0.0.1:-1"
            ports_file_dir: "{self._folder}"
            authorization {{ user: demo, password: "{password}" }}
            jetstream {{ store_dir: "{self._folder}", max_file_store: 1TB }}
        """
        self._start("bus", config, find_server(), "--config")
        ports = self.until("the bus", lambda: "".join(map(Path.read_text, self._folder.glob("*.ports"))))
        self._env |= {
            "NATS_URL": json.loads(ports)["nats"][0],
            "NATS_USER": "demo",
            "NATS_PASSWORD": password,
        }

    def start_member(self, name: str) -> None:
        config = f"""
            name = "{name}"
            state_dir = "{self._folder / name}"
            cpus = 1
            allow_adhoc = true
            [owner]
            policy = "off"
            [bus]
            servers = ["{self._env["NATS_URL"]}"]
            user = "demo"
            password = "{self._env["NATS_PASSWORD"]}"
        """
        self._start(name, config, *MESHD, "serve", "--config")

    def show(self, *args: str) -> str:
        """Runs a meshd command as a user would, and prints it with its output."""
        print(f"\n$ meshd {shlex.join(args)}", flush=True)
        output = self._meshd(*args, stdout=subprocess.PIPE, check=True)
        print(output, end="", flush=True)
        return output

    def read(self, *args: str) -> Any:
        """What a command prints with --json, or None while the fleet cannot answer."""
        return json.loads(self._meshd(*args, "--json", capture_output=True) or "null")

    def values(self, job: str) -> list[int]:
        return list(map(int, self._meshd("results", job, stdout=subprocess.PIPE, check=True).split()))

    def until(self, what: str, condition: Callable[[], Any]) -> Any:
        deadline = time.monotonic() + PATIENCE
        while not (value := condition()):
            for name, process in self.processes.items():
                if process.poll() is not None:
                    sys.exit(f"{name} exited:\n{(self._folder / f'{name}.log').read_text()}")
            if time.monotonic() > deadline:
                sys.exit(f"gave up waiting for {what}")
            time.sleep(0.1)
        return value

    def _meshd(self, *args: str, **options: Any) -> str:
        here = Path(__file__).parent
        return subprocess.run([*MESHD, *args], env=self._env, cwd=here, text=True, **options).stdout

    def _start(self, name: str, config: str, *argv: str) -> None:
        path = self._folder / f"{name}.conf"
        path.write_text(config)
        with path.with_suffix(".log").open("w") as log:
            # In a session of its own, so that Ctrl-C stops the members before the bus that they need.
            self.processes[name] = process = subprocess.Popen(
                [*argv, path], env=self._env, stdout=log, stderr=log, start_new_session=True
            )
        self._stack.callback(_stop, process)


def _stop(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    try:
        process.wait(15)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


def demonstrate(fleet: Fleet) -> None:
    print(f"Starting a nats-server and {len(MEMBERS)} daemons on loopback.", flush=True)
    fleet.start_bus()
    for name in MEMBERS:
        fleet.start_member(name)

    def ready() -> list[dict[str, Any]]:
        members = [each for each in fleet.read("members") or () if each["up"] and not each.get("unavailable")]
        return members if len(members) == len(MEMBERS) else []

    leader = next(each["name"] for each in fleet.until("the members", ready) if each["leader"])
    fleet.show("members")
    job = fleet.show("submit", "--function", "primes:count", "--count", str(BLOCKS)).strip()
    fleet.show("explain", job)

    status = fleet.until("progress", lambda: (now := fleet.read("status", job)) and now["succeeded"] and now)
    victim = fleet.processes.pop(leader)
    victim.kill()
    print(f"\nKilled the leader, {leader}, with {status['succeeded']} of {BLOCKS} items done.")
    fleet.show("wait", job, "--timeout", str(PATIENCE))
    fleet.show("status", job)
    fleet.show("members")

    counts = fleet.values(job)
    print(f"\n{len(counts)} results, which add up to {sum(counts):,} primes below a billion.")
    if (len(counts), sum(counts)) != (BLOCKS, PRIMES):
        sys.exit(f"That is wrong: there are {PRIMES:,}.")
    print("That is the known answer.")


def main() -> None:
    for stop in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(stop, signal.default_int_handler)
    try:
        with ExitStack() as stack:
            demonstrate(Fleet(stack))
    except (MeshdError, subprocess.CalledProcessError) as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
