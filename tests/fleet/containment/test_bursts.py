"""Hundreds of slots that start or stop at once fill the socket between a daemon and its guard, both ways."""

import subprocess
import sys

import pytest

from tests.fleet.harness import PATIENCE

SLOTS = 420
# The daemon's side alone. It reads nothing from the guard during a burst, as within one event.
BURSTS = f"""
import asyncio, os, resource, signal
from meshd.config.daemon import Config
from meshd.member.exec.guard_link import GuardLink

async def main():
    guard = GuardLink(Config(timings={{"lease": 600}}), os.urandom(8).hex(), os.open(os.devnull, os.O_RDONLY))
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    reading = asyncio.create_task(guard.run())
    argv, env = ["/bin/sh", "-c", "exec /bin/sleep 600"], {{"PADDING": "x" * 2000}}
    runners = [
        guard.spawn(argv, env, None, [os.open(os.devnull, os.O_RDWR) for _ in range(4)])
        for _ in range({SLOTS})
    ]
    for runner, _ in runners:
        for number in (signal.SIGTERM, signal.SIGKILL):
            guard.send("signal", id=runner, signal=number, runner=True)
    print(sum([(await death).code < 0 for _, death in runners]))
    guard.close()

asyncio.run(main())
"""


@pytest.mark.thorough
def test_a_daemon_and_its_guard_never_wait_for_each_other(sandbox):
    child = sandbox.spawn(sys.executable, "-c", BURSTS, stdout=subprocess.PIPE)
    assert child.communicate(timeout=2 * PATIENCE)[0] == b"%d\n" % (SLOTS)
