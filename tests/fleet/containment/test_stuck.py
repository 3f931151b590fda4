"""A process that cannot be reaped, as on a device that has hung. Here, a tracer keeps it from its parent."""

import ctypes
import json
import os
import socket
import sys

import pytest

from meshd.guard.channel import GuardChannel
from tests.fleet.harness import PATIENCE, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="containment is Linux's")

PTRACE_SEIZE = 0x4206
SETTINGS = {"hang_seconds": 600, "stuck_seconds": 0.3, "idle": False, "cgroups": False}


def tell(channel, descriptors=(), **order):
    GuardChannel(channel).send(order, list(map(os.dup, descriptors)))
    channel.settimeout(PATIENCE)


@pytest.mark.parametrize("stuck", ["$$", "$!"], ids=["the runner", "its child"])
def test_a_process_that_will_not_die_holds_up_neither_its_lease_nor_other_work(sandbox, tmp_path, stuck):
    ours, theirs = socket.socketpair()
    ours.settimeout(PATIENCE)
    with ours, theirs, ours.makefile() as lines, open(os.devnull, "r+") as nothing:
        argv = [sys.executable, "-m", "meshd.guard", theirs.fileno(), json.dumps(SETTINGS)]
        sandbox.spawn(*argv, pass_fds=[theirs.fileno()])
        deaths = (news for news in map(json.loads, lines) if "code" in news)

        def spawn(runner, script):
            argv = ["/bin/sh", "-c", script]
            tell(
                ours, [nothing.fileno()] * 4, do="spawn", id=runner, argv=argv, env=sandbox.env, account=None
            )

        note = tmp_path / "pid"
        spawn(1, f"sleep 600 & echo {stuck} > {note}; wait")
        pid = int(wait_until(lambda: note.exists() and note.read_text(), "the item to start"))
        if ctypes.CDLL(None).ptrace(PTRACE_SEIZE, pid, None, None):
            pytest.skip("this machine allows no tracing")
        tell(ours, do="signal", id=1, signal=9, runner=True)
        try:
            assert next(deaths).items() >= {"id": 1, "code": -9, "stuck": [pid]}.items()
            spawn(2, "exit 7")
            assert next(deaths).items() >= {"id": 2, "code": 7, "stuck": []}.items()
        finally:
            os.waitpid(pid, 0)
