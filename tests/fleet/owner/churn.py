"""`churn.py [HOST_ROOT]` keeps one core full of processes that live 20 ms, most of them detached.

With a host root, each process adds the time that it used to that root's proc/stat.
"""

import fcntl
import os
import sys
import time
from pathlib import Path


def burn() -> None:
    while time.process_time() < 0.02:
        pass
    for root in map(Path, sys.argv[1:]):
        with (root / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            ticks = int((root / "proc/stat").read_text().split()[1]) + 2
            (root / "draft").write_text(f"cpu  {ticks} 0 0 0 0 0 0 0 0 0\n")
            (root / "draft").replace(root / "proc/stat")


def run_one(*, detached: bool) -> None:
    ended, alive = os.pipe()
    if (child := os.fork()) == 0:
        if detached:
            os.setsid()
        if not (detached and os.fork()):
            burn()
        os._exit(0)
    os.close(alive)
    os.waitpid(child, 0)
    os.read(ended, 1)
    os.close(ended)


if __name__ == "__main__":
    while True:
        for detached in (False, True, True):
            run_one(detached=detached)
